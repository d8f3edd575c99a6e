"""The tables of ``wb.perplexity``, its controls and intervals, tuning, and what it refuses."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
from numpy.testing import assert_allclose

import workbench as wb
from tests.retro.models import tiny_model, transformers_model
from tests.scoring import loops
from tests.scoring.own import SOURCE, Cache
from workbench.inference.tables import Tables
from workbench.scoring.model import CausalModel


def test_the_summary_follows_from_the_tokens(scores, texts, methods):
    table, tokens = scores.summary(against="none"), scores.tokens
    assert list(table.index) == ["none", *methods] and (table.tokens == len(tokens)).all()
    nats = tokens[table.index].astype(float).sum()
    assert_allclose(table.perplexity, np.exp(nats / len(tokens)))
    assert_allclose(table.word_perplexity, np.exp(nats / len(" ".join(texts[:6]).split())))
    assert_allclose(table.bits_per_byte, nats / len("".join(texts[:6]).encode()) / math.log(2))
    assert_allclose(table.gain, (nats["none"] - nats) / len(tokens), atol=1e-12)
    assert_allclose(scores.by_document()["kNN-LM"], tokens.groupby("document")["kNN-LM"].mean(), rtol=1e-5)
    assert scores.documents.opening[2] + "".join(tokens.query("document == 2").token) == texts[2]


def made_up(none, method, random, size=50):
    """Documents of equal tokens, with one loss each."""
    numbers = np.arange(len(none))
    places = pd.DataFrame({"document": numbers.repeat(size)})
    documents = pd.DataFrame({"document": numbers, "tokens": size, "words": 9, "bytes": 99, "overlap": 0, "seen": ""})
    frames = {
        "tokens": places.assign(none=np.repeat(none, size), it=np.repeat(method, size)),
        "controls": places.assign(it=np.repeat(random, size)),
        "documents": documents,
    }
    facts = {"methods": {"it": ""}, "model": "", "window": 1, "stride": 1, "seed": 0}
    return wb.Scores(Tables("scores", frames | dict.fromkeys(("evidence", "left_out"), pd.DataFrame()), facts))


@pytest.mark.parametrize(("random", "control", "gain"), [(-0.2, "random", 0.3), (0.4, "none", 0.5)])
def test_the_gain_is_paired_and_against_the_better_control(random, control, gain):
    levels = np.random.default_rng(0).normal(3, 1, 40)
    row = made_up(levels, levels - 0.5, levels + random).summary().loc["it"]
    assert row.against == control and row[["gain", "gain_low", "gain_high"]].tolist() == pytest.approx([gain] * 3)
    assert row.loss_high - row.loss_low == pytest.approx(2 * 1.96 * levels.std() / 40**0.5, rel=0.1)
    assert math.isnan(made_up(levels[:4], levels[:4], levels[:4]).summary().gain_low["it"])


def test_compact_tables_and_plots():
    import matplotlib.pyplot as plt

    levels = np.arange(1.0, 7)
    scores = made_up(levels, levels - 0.5, levels - 0.2)
    short = wb.compact(scores.summary(), 2)
    assert short.gain.tolist() == ["0.00 [0.00, 0.00]", "0.30 [0.30, 0.30]"] and "gain_low" not in short
    assert wb.compact(made_up(levels[:2], levels[:2] - 1, levels[:2]).summary(), 1).gain["it"] == "1.0"
    for against, gain in ((None, 0.3), ("none", 0.5)):
        ax = scores.plot(against=against)
        assert ax.lines[1].get_xdata() == pytest.approx([gain])
        assert ax.get_yticklabels()[0].get_text() == f"it\nagainst {against or 'random'}"
    plt.close("all")


def test_each_control_is_its_method_with_random_evidence(scores, ours, theirs, train, texts, sample_retro):
    first = scores.tokens.query("document == 0")
    shares = {name: np.concatenate([text[skip:] for text in train]) for name, skip in (("kNN-LM", 1), ("∞-gram", 0))}
    for name, weight in (("kNN-LM", 0.25), ("∞-gram", 0.1)):
        frequency = np.array([(shares[name] == token).mean() for token in first.token_id])
        expected = -np.log((1 - weight) * np.exp(-first.none) + weight * frequency)
        assert_allclose(scores.controls[name][: len(first)], expected, atol=1e-4)
    drawn = np.random.default_rng((0, 0, 0)).integers(sample_retro.get_db_num_chunks())
    encode = sample_retro.tokenizer.encode
    passage = "".join(sample_retro.get_db_chunk_and_continuation_text(drawn)).split("<|endoftext|>")[0]
    front, ids = encode(passage)[: 48 - len(encode("\n\n"))] + encode("\n\n"), encode(texts[0])
    expected = [-math.log(loops.next_probabilities(theirs, front + ids[:at])[ids[at]]) for at in range(8, 20)]
    assert_allclose(scores.controls["in context"][7:19], expected, atol=1e-4)


def test_the_evidence_names_its_source(scores, train, sample_corpus, sample_retro, texts):
    read = scores.evidence.query("method == 'in context' and document == 1 and start <= 17 < end").iloc[0]
    best = sample_retro.search(sample_retro.tokenizer.decode(sample_retro.tokenizer.encode(texts[1])[:16]), 1).iloc[0]
    assert (read.title, read.source_document) == (best.title, best.document) and read.text[:40] == best.text[:40]
    for name in ("kNN-LM", "∞-gram"):
        rows = scores.evidence.query(f"method == {name!r}").sample(50, random_state=0)
        for row in rows.itertuples():
            quoted = (row.text + row.continuation).removesuffix("<|endoftext|>").strip("\ufffd")
            assert quoted in train.text(row.source_document) and row.title == train.title(row.source_document)


def test_a_corpus_of_any_tokenizer_is_scored_as_its_text(ours, sample_retro, texts, tmp_path):
    expected = wb.perplexity(ours, [texts[0], "", texts[1]]).tokens
    assert set(expected.document) == {0, 2}
    for number, tokenizer in enumerate((sample_retro.tokenizer, None)):
        corpus = wb.Corpus.from_texts([texts[0], "", texts[1]], tmp_path / str(number), tokenizer, 1, vocab_size=300)
        pd.testing.assert_frame_equal(wb.perplexity(ours, corpus).tokens, expected)


@pytest.mark.slow
def test_neighbors_and_scores_cross_tokenizers(scores, sample_retro, train, suffixes, texts, tmp_path):
    other = wb.Corpus.from_texts(texts, tmp_path / "corpus", None, 1, vocab_size=400)
    model, options = tiny_model(other, "gpt"), {"tokenizer": other.tokenizer}
    store = wb.Datastore.build(model, train.select([0, 1]), tmp_path / "store", **options)
    assert other.tokenizer.decode(store.values).endswith(train.text(1)[9:] + "<|endoftext|>")
    methods = {
        "in context": wb.InContext(sample_retro, 64),
        "kNN-LM": wb.KNNLM(store),
        "∞-gram": wb.InfiniGram(suffixes),
    }
    theirs = wb.perplexity(model, texts[6:0:-1], methods, allow_seen=True, **options)
    assert theirs.summary().gain["∞-gram"] > 0.5  # The model is untrained, so right counts help it much.
    paired = theirs.summary(against=(scores, "kNN-LM")).loc["none"]
    ours_nats = scores.tokens.query("document > 0")["kNN-LM"].sum()
    difference = ours_nats - theirs.tokens.query("document > 0").none.sum()
    assert paired.documents == 5 and paired.against == "model: kNN-LM"
    assert paired.gain_bits_per_byte == pytest.approx(
        difference / len("".join(texts[1:6]).encode()) / math.log(2), 1e-4
    )


def test_a_start_token_comes_first_only_where_the_tokenizer_adds_one(theirs, sample_retro, train, texts, tmp_path):
    backend, start = copy.deepcopy(sample_retro.tokenizer.backend), sample_retro.tokenizer.bos_id
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", None, [("<s>", start), ("</s>", 0)]
    )
    ids = [start, *sample_retro.tokenizer.encode(texts[0])[:40]]
    text, methods = (
        sample_retro.tokenizer.decode(ids[1:]),
        {"it": wb.InContext(lambda queries: [["Tide."]] * len(queries))},
    )
    tokens = wb.perplexity(theirs, text, methods, 32, 9, tokenizer=backend).tokens
    assert tokens.position.tolist() == list(range(40))
    assert_allclose(tokens.none, loops.losses(loops.alone(theirs, ids, 32, 9), ids), atol=1e-4)
    prompt = [start, *sample_retro.tokenizer.encode("Tide."), *sample_retro.tokenizer.encode("\n\n"), *ids[1:5]]
    assert tokens.it[4] == pytest.approx(-math.log(loops.next_probabilities(theirs, prompt)[ids[5]]), abs=1e-4)
    store = wb.Datastore.build(theirs, train.select([0]), tmp_path / "store", tokenizer=backend)
    assert store.values.tolist() == train[0][1:].tolist()
    assert_allclose(store.keys[:9], loops.keys(theirs, [start, *train[0][:10].tolist()], 96, 48)[1:], atol=4e-3)


@pytest.mark.parametrize("name", ["kNN-LM", "∞-gram", "ensemble", "own"])
def test_tuning_finds_the_best_setting_and_remembers_its_text(ours, methods, sample_retro, texts, name):
    more = {
        "ensemble": wb.InContext(sample_retro, 32, num_neighbors=2, ensemble=True),
        "own": Cache().replace(weight=0.4),
    }
    method = (methods | more)[name]
    before, valid = repr(method), texts[6][:300]
    tuned = method.tune(ours, valid, allow_seen=True)
    rivals = {"tuned": tuned, "untuned": method}
    for setting, values in method.grid.items():
        place = values.index(getattr(tuned, setting))
        rivals |= {f"{setting} {v}": tuned.replace(**{setting: v}) for v in values[max(place - 1, 0) : place + 2]}
    losses = wb.perplexity(ours, valid, rivals, allow_seen=True).summary().loss.drop("none")
    assert losses["tuned"] <= losses.min() + 1e-6 and losses["tuned"] < losses["untuned"] and repr(method) == before
    with pytest.raises(wb.WorkbenchError, match=r"seen text.*allow_seen=True"):
        wb.perplexity(ours, valid, {name: tuned})


def test_an_own_method_is_short_and_right(ours, theirs, sample_retro, texts):
    assert len([line for line in SOURCE.splitlines() if line]) <= 20
    scores, ids = wb.perplexity(ours, texts[0], {"cache": Cache()}), sample_retro.tokenizer.encode(texts[0])
    expected = np.exp(-scores.tokens.none.to_numpy(float))
    for at in range(1, len(ids)):
        if following := [ids[place + 1] for place in range(at - 1) if ids[place] == ids[at - 1]]:
            expected[at - 1] = 0.9 * expected[at - 1] + 0.1 * following.count(ids[at]) / len(following)
    assert_allclose(scores.tokens.cache, -np.log(expected), atol=1e-4)
    assert scores.evidence.text.iloc[0] in scores.browse()._html


class Giving(wb.Method):
    def __init__(self, change):
        self.change = change

    def next_token(self, model, tokens, log_probs):
        return self.change(log_probs)


def test_bad_input_is_refused(ours, folder, retro_model, sample_retro, datastore, texts, tmp_path):
    other, file, unknown = copy.deepcopy(ours), tmp_path / "text.txt", transformers_model(sample_retro, "gpt2")
    file.write_text("A file.")
    with torch.no_grad():
        next(other.parameters())[7, 3] += 1e-3
    cases = {
        "keys of another model": (other, texts[0], {"it": wb.KNNLM(datastore)}),
        "stride=33 is above the window of 32": (ours, texts[0], None, 32, 33),
        "stride=40 is above the window of 32": (ours, texts[0], {"it": wb.InContext(sample_retro, 40)}, 32),
        "window=97 outruns the 96": (ours, texts[0], None, 97),
        "no room for 9 passage": (ours, texts[0], {"it": wb.InContext(sample_retro, num_neighbors=9)}, 16),
        "has no cross-attention": (ours, texts[0], {"it": wb.CrossAttention(sample_retro)}),
        "holds no whole chunk": (retro_model, texts[0], {"it": wb.CrossAttention(sample_retro)}, 16),
        "is a path": (ours, str(file)),
        r"text\[1\] is None": (ours, ["a b", None]),
        "no token to score": (ours, ["", "a"]),
        "holds no tokenizer": (unknown, texts[0]),
        "cannot be called 'none'": (ours, texts[0], {"none": Cache()}),
        "give a dict": (ours, texts[0], Cache()),
        "defines no next_token": (ours, texts[0], {"it": wb.Method()}),
        "sum to 2.718": (ours, texts[0], {"it": Giving(lambda log_probs: log_probs + 1)}),
        "sum to nan": (ours, texts[0], {"it": Giving(lambda log_probs: log_probs * math.nan)}),
        "log-probabilities": (ours, texts[0], {"it": Giving(lambda log_probs: log_probs[1:])}),
    }
    for message, arguments in cases.items():
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.perplexity(*arguments)
    with pytest.raises(wb.WorkbenchError, match="no weight or temperature"):
        wb.InContext(sample_retro).tune(ours, texts[0])
    with pytest.raises(wb.WorkbenchError, match="also pass ensemble=True"):
        wb.InContext(sample_retro, num_neighbors=2, temperature=0.1)
    assert CausalModel(folder).fingerprint == CausalModel(ours).fingerprint
