"""Text that a method can read, or that the model trained on, is not scored by default."""

import numpy as np
import pytest

import workbench as wb
from tests.retro.models import tiny_model
from tests.scoring.own import Cache
from tests.train.support import fit_here
from workbench.corpus import duplicates
from workbench.scoring.text import Tokenized

FRESH = "Quarterly revenue of the bakery doubled after its owner taught herself double-entry bookkeeping at night."


@pytest.fixture(scope="module")
def readers(methods, train, sample_retro):
    retriever, own = wb.Retriever([train.text(number) for number in range(len(train))]), Cache()
    own.corpus = train
    more = {"retriever": retriever, "function": lambda queries, k: [retriever.search(query, k) for query in queries]}
    return methods | {name: wb.InContext(source, 32) for name, source in more.items()} | {"own": own}


@pytest.mark.parametrize("name", ["in context", "kNN-LM", "∞-gram", "retriever", "function", "own"])
def test_text_of_the_database_is_refused_or_left_out(ours, readers, train, name):
    method, text = {name: readers[name]}, train.text(3)
    copies = [text, f" {text[:-20]} and so on.", text[50:250], f"{train.text(4)}\n{text}"]
    with pytest.raises(wb.WorkbenchError, match=r"4 in a method's database.*allow_seen=True"):
        wb.perplexity(ours, copies, method)
    with pytest.warns(match="Left out 1 seen documents"):
        scores = wb.perplexity(ours, [text, FRESH], method)
    assert scores.left_out.document.tolist() == [0] and set(scores.tokens.document) == {1}
    assert scores.summary().left_out.tolist() == [1, 1] and scores.documents.overlap[0] == 0
    allowed = wb.perplexity(ours, copies[2], method, allow_seen=True)
    assert allowed.summary().overlap[name] > 0.9 and "Seen text" in allowed.browse()._html


def test_one_string_that_joins_fresh_text_and_the_databases_is_seen(ours, methods, train):
    text = " ".join([FRESH] * 60) + "".join(map(train.text, range(14)))
    with pytest.raises(wb.WorkbenchError, match="seen text"):
        wb.perplexity(ours, text, {"it": methods["∞-gram"]})


def test_training_text_is_left_out(train, tmp_path):
    config = wb.TrainConfig(train_steps=1, seq_length=32, global_batch_size=2)
    model = wb.ModelConfig(kind="gpt", layers=1, hidden=8, heads=2)
    run = fit_here(wb.Trainer(model, train.select(range(10)), tmp_path, config, valid_fraction=0, device="cpu"))
    with pytest.warns(match="1 nearly copied in the training text, 1 trained on"):
        scores = wb.perplexity(run, [train.text(2), train.text(2) + " Yes.", FRESH])
    assert scores.documents.document.tolist() == [2] and scores.window == 32
    with pytest.raises(wb.WorkbenchError, match="2 trained on"):
        wb.perplexity(run, [train.text(2) + "\n", " " + train.text(3)])


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_method_that_could_only_mislead_is_refused(ours, methods):
    with pytest.raises(wb.WorkbenchError, match="never be called"):
        type("Changed", (wb.KNNLM,), {"next_token": Cache.next_token})
    with pytest.raises(wb.WorkbenchError, match="not numbers"):
        wb.perplexity(ours, FRESH, {"it": methods["kNN-LM"].replace(weight=7)})


@pytest.mark.parametrize("seed", range(3))
def test_shared_grams_equal_a_plain_scan(sample_retro, seed, monkeypatch):
    monkeypatch.setattr(duplicates, "_TOKENS_AT_ONCE", 50)  # Long documents are then cut.
    dice = np.random.default_rng(seed)
    asked, known = ([dice.integers(5, 7, size).tolist() for size in (0, 3, 13, 62, 63, 0, 300)] for _ in range(2))
    grams = {tuple(text[at : at + 13]) for text in known for at in range(max(len(text) - 12, 1))}
    sides = [Tokenized.of(side).documents(sample_retro.tokenizer) for side in (asked, known)]
    found = duplicates.shared_grams(sides[0], sides[1:])
    for text, marks in zip(asked, found, strict=True):
        assert marks.tolist() == [
            tuple(text[at : at + 13]) in grams for at in range(len(text) and max(len(text) - 12, 1))
        ]
    assert 0 < found[-1].mean() < 1


def test_it_leaves_out_what_evaluate_leaves_out(ours, sample_retro, tmp_path):
    """Beside held-out text there are a near copy, an excerpt, and a text that shares only one passage."""
    source, decode = sample_retro.database.train.documents()[0], sample_retro.tokenizer.decode
    ids = max(source.texts(), key=len).tolist()
    texts = [FRESH, decode([*ids[:40], 9, *ids[41:]]), decode(ids[20:90]), decode(ids[20:90]) + FRESH]
    corpus = wb.Corpus.from_texts(texts, tmp_path / "corpus", sample_retro.tokenizer, 1)
    with pytest.warns(match="Left out 2 seen"):
        scores = wb.perplexity(ours, corpus, {"it": wb.InContext(sample_retro, 64)})
        evaluation = sample_retro.neighbors_for(corpus, tmp_path / "retro").evaluate(tiny_model(sample_retro))
    assert scores.left_out.document.tolist() == evaluation.left_out.document.tolist() == [1, 2]
    assert scores.documents.overlap[1] == pytest.approx(70 / (len(corpus[3]) - 1), abs=0.02)
