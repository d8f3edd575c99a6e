"""The bucket explorer and the side-by-side view, through their traits and the messages that a browser sends."""

import re

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support import texts_of
from workbench.retrieval import LSHIndex, Questions, Retriever, compare_retrievers, side_by_side

HOSTILE = "<img src=x onerror=alert(1)>"


def act(widget, action, value=None):
    widget._receive(widget, {"action": action, "value": value}, [])
    return widget._html


@pytest.fixture(scope="module")
def dense(sample_corpus, tmp_path_factory):
    frame = pd.DataFrame({"text": [f"{text} {HOSTILE}" for text in texts_of(sample_corpus)], "title": HOSTILE})
    return Retriever.build("tfidf-16", frame.assign(id=frame.index + 1000), tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def index(dense, tmp_path_factory):
    return LSHIndex.build(dense.embeddings, tmp_path_factory.mktemp("lsh"), 16, 2)


def listed_ids(html):
    return [int(number) for number in re.findall(r">id (\d+)<", html)]


def test_a_clicked_point_or_bar_opens_its_bucket(index, dense):
    explorer = index.browse(dense.blocks, dense.embeddings)
    assert listed_ids(explorer._html) == (index.bucket(index.occupancy[0].argmax())[:10] + 1000).tolist()
    assert "<img" not in explorer._repr_html_() and "&lt;img" in explorer._html
    hashes = index.hash(index.vectors)
    assert 1233 in listed_ids(act(explorer, "row", "233")) and explorer.bucket == hashes[233, 0]
    assert 1233 in listed_ids(act(explorer, "table", "1")) and explorer.bucket == hashes[233, 1]
    act(explorer, "bar", str(explorer._bins()[1].max()))
    assert index.occupancy[1, explorer.bucket] == index.occupancy[1].max()
    act(explorer, "step", "1")
    assert index.occupancy[1, explorer.bucket] == np.sort(index.occupancy[1])[-2]


def test_a_query_shows_its_probes_and_what_it_missed(index, dense):
    explorer, query = index.browse(dense.blocks, dense.embeddings), "storm petrel market barrels"
    vector = dense.embeddings.embedder.embed([query])
    explorer.probes = 1
    html = act(explorer, "query", query)
    truth = np.argsort(-(index.vectors @ vector[0]))[:10]
    missed = np.setdiff1d(truth, index.search(vector, 10, 1)[1])
    assert html.count("missed: needs") == len(missed) > 0 and listed_ids(html)[-10:] == (truth + 1000).tolist()
    assert explorer.bucket == index.hash(vector)[0, 0]
    assert "finds 10 of its 10" in act(explorer, "probes", "16")


def test_the_explorer_says_why_and_stays_usable(index, dense):
    explorer = index.browse(dense.blocks, dense.embeddings, "lanterns")
    before = explorer.bucket
    assert "bucket 99 does not exist" in act(explorer, "bucket", "99")
    assert "knows no word" in act(explorer, "query", "zzzz")
    assert (explorer.bucket, explorer.query) == (before, "lanterns")
    act(explorer, "bucket", "3")
    assert (explorer.bucket, explorer.error) == (3, "")
    assert listed_ids(index.browse()._html)
    with pytest.raises(wb.WorkbenchError, match="2 blocks for 240 rows"):
        index.browse(["a", "b"])


def test_side_by_side(dense):
    retrievers = {"BM25": Retriever(dense.blocks), HOSTILE: dense}
    view = side_by_side(retrievers)
    html = act(view, "query", "amber flashes")
    assert listed_ids(html) == [n for retriever in retrievers.values() for n in retriever.search("amber flashes", 5).id]
    assert "<img" not in html and "Nothing was found" in act(view, "query", "zzzz")

    paragraphs = dense.blocks.texts(np.arange(30))
    result = compare_retrievers(retrievers, Questions([text[:90] for text in paragraphs], paragraphs=paragraphs))
    view = result.browse()
    html = act(view, "disagreement")
    assert (result.ranks.loc[view.question] == 1).sum() == 1 and html.count("first right block at 1<") == 1
    assert "question 30 does not exist" in act(view, "question", "30")


def test_blocks_with_one_text_each_get_their_own_rank():
    blocks = pd.DataFrame({"text": ["amber light"] * 3 + ["goat cheese"]})
    view = side_by_side({"a": Retriever(blocks), "b": Retriever(blocks)}, "amber")
    assert re.findall(r">b: (\d)<", view._html) == ["1", "2", "3"]
