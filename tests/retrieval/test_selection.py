"""Searches that are called exact equal brute force, ties included, and the filter works inside them."""

import numpy as np
import pytest

from workbench.retrieval.indexes import Filter, Queries, exact, selection
from workbench.retrieval.indexes.ranking import post_filter


def brute_force(scores, allowed, k):
    masked = np.pad(np.where(allowed, scores, -np.inf), ((0, 0), (0, k)), constant_values=-np.inf)
    rows = np.argsort(-masked, axis=1, kind="stable")[:, :k]
    return np.where(np.take_along_axis(masked, rows, 1) > -np.inf, rows, -1)


def filter_of(allowed):
    return Filter(lambda numbers, rows: allowed[numbers[:, None], rows])


def tied_case(seed):
    """Small whole numbers, so that every score is exact and most are tied. Each query may find its own share."""
    random = np.random.default_rng(seed)
    size, asked, k = (int(random.choice(choices)) for choices in ([3, 90, 2500], [1, 7, 70], [1, 10, 40]))
    vectors, queries = (random.integers(-2, 3, (rows, 5)).astype(np.float32) for rows in (size, asked))
    queries[:, 0] = 1
    return vectors, queries, k, random.random((asked, size)) < random.choice([0, 0.01, 0.5, 1], (asked, 1))


@pytest.mark.parametrize("by_distance", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_exact_search_equals_brute_force(monkeypatch, seed, by_distance):
    monkeypatch.setattr(exact, "_SCORES_AT_ONCE", 1 << (12 + 4 * (seed % 2)))
    monkeypatch.setattr(exact, "_QUERIES_AT_ONCE", 32)
    vectors, queries, k, allowed = tied_case(seed)
    true = -((queries[:, None] - vectors) ** 2).sum(2) if by_distance else queries @ vectors.T
    scores, rows = exact.open_exact(vectors, by_distance=by_distance)(Queries(queries), k, filter_of(allowed))
    assert np.array_equal(rows, brute_force(true, allowed, k))
    assert np.array_equal(scores, np.where(rows >= 0, np.take_along_axis(true, rows, 1), -np.inf))


@pytest.mark.parametrize("dim", [7, 64, 100])
def test_copies_of_a_vector_come_in_the_order_of_their_rows_in_any_batch(dim):
    """A matrix product rounds a row differently at the edge of a block."""
    random = np.random.default_rng(dim)
    distinct, owners = random.normal(size=(12, dim)).astype(np.float32), random.integers(0, 12, 3001)
    queries, search = random.normal(size=(601, dim)).astype(np.float32), exact.open_exact(distinct[owners])
    expected = brute_force((queries.astype(float) @ distinct.T)[:, owners], True, 10)
    for batch in (1, 3, 601):
        assert np.array_equal(search(Queries(queries[:batch]), 10, Filter())[1], expected[:batch])


@pytest.mark.parametrize("seed", range(10))
def test_filtering_afterwards_equals_brute_force(seed):
    vectors, queries, k, allowed = tied_case(seed)
    true = queries @ vectors.T

    def propose(numbers, count):  # Of equal rows it gives the last, which is the wrong end.
        rows = len(vectors) - 1 - np.argsort(-true[numbers, ::-1], axis=1, kind="stable")[:, :count]
        return np.take_along_axis(true[numbers], rows, 1), rows

    found = post_filter(propose, len(queries), k, filter_of(allowed), len(vectors), whole_ties=True)[1]
    assert np.array_equal(found, brute_force(true, allowed, k))


def test_a_row_that_is_offered_again_is_kept_once():
    random = np.random.default_rng(0)
    true, allowed = random.random((20, 300), np.float32), random.random((20, 300)) < 0.7
    best = selection.Best(20, 10, filter_of(allowed), above=0.95, repeats=True)
    for rows in (np.arange(200), np.arange(100, 300), np.arange(0, 300, 3)):
        best.offer_block(np.arange(20), true[:, rows], rows)
    assert np.array_equal(best.found()[1], brute_force(true, allowed & (true > 0.95), 10))
