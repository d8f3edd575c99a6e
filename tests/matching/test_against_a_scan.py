"""Counts, places and next tokens equal those of a plain scan, wherever shards and documents end."""

import numpy as np
import pytest

import workbench as wb
from tests.matching.scan import following, megatron_corpus, places, random_documents, random_query

# Ids whose bytes are zero, equal to those of the reserved values, or found across two neighboring ids.
ALPHABETS = [
    ([0], "<u2"),
    ([0, 1, 254], "<u2"),
    ([0, 255], "<u2"),
    ([1, 256, 257, 255, 0xFF00], "<u2"),
    ([0, 65533, 0xFEFF], "<u2"),
    ([65534, 65535, 3], "<u2"),
    ([0, 65535, 65536, 69999], "<i4"),
    ([5, 2**24 - 1, 2**24 + 5], "<i4"),
]


@pytest.fixture(scope="module", params=range(2 * len(ALPHABETS)))
def case(request, tmp_path_factory):
    rng, (alphabet, dtype) = np.random.default_rng(request.param), ALPHABETS[request.param // 2]
    documents, folder = random_documents(rng, alphabet), tmp_path_factory.mktemp("scan")
    corpus = megatron_corpus(folder / "ids", documents, dtype)
    index = wb.SuffixIndex.build(corpus, folder / "index", 1, shard_tokens=(60, 10**6)[request.param % 2])
    assert (len(index.shards) > 1) == (request.param % 2 == 0)
    return documents, index, [random_query(rng, documents, alphabet) for _ in range(20)]


def test_counts_and_places(case):
    documents, index, queries = case
    for query in queries:
        expected = places(documents, query)
        assert index.count(query) == len(expected)
        for limit in (3, None):
            assert [(hit.document, hit.offset) for hit in index.hits(query, limit)] == expected[:limit]
    found = index.find(documents[0][:2], limit=7)
    assert list(zip(found.document, found.offset, strict=True)) == places(documents, documents[0][:2])[:7]


def test_next_tokens(case):
    documents, index, queries = case
    for query in [*queries[:8], *(ids[-50:] for ids in documents[:3] if ids)]:
        length, counts = following(documents, query)
        found = index.next_tokens(query)
        assert list(zip(found.token_id, found["count"], strict=True)) == sorted(
            counts.items(), key=lambda item: (-item[1], item[0])
        )
        assert set(found.context_length) == {length}


def test_contexts_of_every_token(case):
    documents, index, queries = case
    ids = [*documents[0][-45:], *queries[0][:40], *queries[1][:10]]
    found = index.contexts(ids)
    for at, token in enumerate(ids):
        length, counts = following(documents, ids[:at])
        row = found.lengths[at], found.totals[at], found.counts[at], found.sparse[at]
        assert row == (length, sum(counts.values()), counts.get(token, 0), len(counts) == 1)
    assert dict(zip(*index.next_counts([]), strict=True)) == following(documents, [])[1]
