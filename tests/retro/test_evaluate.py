import difflib
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import workbench as wb
from tests.retro.models import sample_losses, tiny_model
from tests.support import corpus_of_ids
from workbench.inference.evaluation import Evaluation
from workbench.inference.live import in_share, search_chunks
from workbench.inference.tables import Tables

SIZE = 32


@pytest.fixture(scope="module")
def models(sample_retro):
    return tiny_model(sample_retro), tiny_model(sample_retro, "gpt", seed=1)


@pytest.fixture(scope="module")
def bm25(sample_corpus, tmp_path_factory):
    return wb.build_retro(sample_corpus, tmp_path_factory.mktemp("bm25"), 32, 128, 0.1, index="bm25", num_neighbors=2)


@pytest.fixture(scope="module")
def evaluation(sample_retro, models, bm25):
    return sample_retro.evaluate(
        models[0],
        baseline=models[1],
        neighbor_counts=(4, 1, 2),
        retrievers={"tfidf": sample_retro, "$bm25_$": bm25},
        database_shares=(0.1, 1),
        limit=None,
    )


def longest(sample, chunk, retriever, count):
    part = slice(chunk * SIZE, (chunk + 1) * SIZE)
    own = sample["text"][part][sample["text_mask"][part]].tolist()
    pairs = zip(sample["neighbor_tokens"][retriever, :count], sample["neighbor_mask"][retriever, :count], strict=True)
    return max(difflib.SequenceMatcher(None, own, t[m].tolist(), False).find_longest_match().size for t, m in pairs)


@pytest.fixture(scope="module")
def tokens(sample_retro, models, bm25):
    """A row for every real token outside its sample's first chunk, scored one sample at a time."""
    rows = []
    for number, sample in enumerate(sample_retro.get_pt_dataset("valid")):
        losses = {name: sample_losses(models[0], sample, count) for name, count in (("on", 2), ("off", 0), ("four", 4))}
        losses["baseline"] = sample_losses(models[1], sample)
        losses["bm25"] = sample_losses(models[0], bm25.get_pt_sample("valid", number), 2)
        for chunk in range(1, 4):
            real = np.flatnonzero(sample["text_mask"][chunk * SIZE : (chunk + 1) * SIZE])
            facts = {"sample_id": number, "chunk": chunk, "next_overlap": longest(sample, chunk, chunk - 1, 2)}
            known = sample["neighbor_mask"][chunk].any()
            facts["ratio"] = longest(sample, chunk, chunk, 10) / max(len(real), 1) if known else 1
            facts["same"] = sample_retro.tokenizer.eod_id not in sample["text"][(chunk - 1) * SIZE : chunk * SIZE]
            for position in real:
                at = chunk * SIZE + position
                token = sample["text"][at]
                size = 1 if token == sample_retro.tokenizer.eod_id else len(sample_retro.gpt_to_text([token]).encode())
                scores = {name: float(values[at - 1]) for name, values in losses.items()}
                rows.append(facts | scores | {"position": position, "bytes": size})
    return pd.DataFrame(rows)


def test_every_condition_scores_the_same_real_tokens(evaluation, tokens):
    summary, names = evaluation.summary(), ["on", "off", "baseline"]
    assert summary.index.tolist() == ["on", "off", "random", "baseline"]
    assert evaluation.chunks.tokens.sum() == len(tokens) < SIZE * len(evaluation.chunks)
    assert_allclose(summary.loss[names], tokens[names].mean(), atol=1e-5)
    assert_allclose(summary.perplexity[names], np.exp(tokens[names].mean()), rtol=1e-5)
    assert_allclose(summary.bits_per_byte[names], tokens[names].sum() / tokens.bytes.sum() / math.log(2), atol=1e-5)
    assert_allclose(summary.gain[names], tokens.baseline.mean() - tokens[names].mean(), atol=1e-5)
    assert evaluation.summary(against="off").gain["on"] == pytest.approx((tokens.off - tokens.on).mean(), abs=1e-5)
    assert_allclose(evaluation.chunks.loss_on, tokens.groupby(["sample_id", "chunk"]).on.mean(), atol=1e-5)
    assert (evaluation.chunks.loss_random != evaluation.chunks.loss_on).all()


def test_splits_match_a_plain_grouping(evaluation, tokens):
    def on(table):
        return table.xs("on", level="condition").loss

    groups = pd.cut(tokens.next_overlap, [-1, 7, 15, 32], labels=["0-7", "8-15", "16-32"])
    assert on(evaluation.by_next_overlap()).to_dict() == pytest.approx(tokens.groupby(groups).on.mean().to_dict())
    assert_allclose(on(evaluation.by_position()), tokens.groupby("position").on.mean(), atol=1e-5)
    assert (
        on(evaluation.by_dataset()).tolist() == pytest.approx([tokens.on.mean()]) and evaluation.overlap_neighbors == 6
    )
    assert on(evaluation.by_same_document()).to_dict() == pytest.approx(tokens.groupby("same").on.mean().to_dict())
    by_overlap = on(evaluation.by_overlap())
    assert by_overlap.index[[0, -1]].tolist() == [1 / 8, 1]
    assert_allclose(by_overlap, [tokens.on[tokens.ratio <= alpha].mean() for alpha in by_overlap.index], atol=1e-5)
    unseen = min(set(range(1, 32)) - set(tokens.next_overlap))
    empty = evaluation.by_next_overlap([unseen, unseen + 1]).loc[f"{unseen}-{unseen}"]
    assert (empty.chunks == 0).all() and empty.loss.isna().all()


def test_neighbor_counts_retrievers_and_database_sizes_share_those_tokens(evaluation, tokens, sample_retro):
    assert evaluation.by_neighbors().index.tolist() == [1, 2, 4]
    assert_allclose(evaluation.by_neighbors().loss[[2, 4]], tokens[["on", "four"]].mean(), atol=1e-5)
    assert_allclose(evaluation.by_retriever().loss, tokens[["on", "bm25"]].mean(), atol=1e-5)
    sizes = evaluation.by_database_size()
    assert sizes.database_chunks[1] == sample_retro.get_db_num_chunks()
    assert sizes.loss[1] == pytest.approx(tokens.on.mean(), abs=1e-4) and sizes.loss[0.1] != sizes.loss[1]


def test_a_share_of_the_database_is_whole_documents_searched_to_the_end(sample_retro):
    database, everything = sample_retro.database, np.arange(sample_retro.get_db_num_chunks())
    small, large = (in_share(database, everything, share, 0) for share in (0.03, 0.5))
    assert small.any() and large[small].all() and 0.4 < large.mean() < 0.6
    assert pd.Series(large).groupby(database.chunks(everything).document).nunique().max() == 1
    sample = database.split("valid").sample(0)
    for tokens, found in zip(
        sample.tokens[:3], search_chunks(sample_retro.searcher, sample.tokens, sample.mask, 5, 0.03), strict=False
    ):
        ranked = sample_retro.search(sample_retro.gpt_to_text(tokens), len(everything)).chunk
        assert found.tolist() == ranked[small[ranked]].head(5).tolist()


def test_a_new_search_embeds_chunks_as_the_build_did(sample_retro, monkeypatch):
    """A bi-encoder gives a query another vector than a block of the same text."""
    database = sample_retro.database
    embed, sample = sample_retro.searcher.loaded_embedder.embed, database.split("valid").sample(0)
    monkeypatch.setattr(
        sample_retro.searcher.loaded_embedder, "embed", lambda texts, queries: embed(texts) * (-1 if queries else 1)
    )
    assert np.array_equal(
        search_chunks(sample_retro.searcher, sample.tokens[:3], sample.mask[:3], 1), sample.neighbors[:3, :1]
    )


def made_up(chunks, losses):
    columns = pd.DataFrame({"scored": True} | {str(n): each.ravel() for n, each in enumerate(losses.values())})
    frames = {"chunks": chunks, "losses": columns} | dict.fromkeys(
        ("neighbors", "left_out", "metadata"), pd.DataFrame()
    )
    facts = {"conditions": list(losses), "data_key": "valid", "database_chunks": 1, "overlap_neighbors": 10, "seed": 0}
    return Evaluation(Tables("evaluation", frames, facts | {"baseline": "baseline", "excluded": []}))


def test_intervals_resample_documents_not_chunks():
    """Forty documents of fifty equal chunks are forty observations, and a paired gain has none of their spread."""
    levels = np.random.default_rng(0).normal(3, 1, 40)
    off = np.repeat(levels, 50)[:, None] * np.ones(4)
    chunks = pd.DataFrame({"dataset": np.arange(2000) // 1000, "document": np.arange(2000) // 50 % 20, "bytes": 8})
    losses = {("condition", "on"): off - 0.5, ("condition", "off"): off}
    summary = made_up(chunks, losses).summary()
    assert (summary.loss_high - summary.loss_low)["on"] == pytest.approx(2 * 1.96 * levels.std() / 40**0.5, rel=0.1)
    assert_allclose(summary.loc["on", ["gain_low", "gain_high"]].astype(float), 0.5)


def evaluation_of(losses, **columns):
    """Forty chunks of eight tokens, each a document of its own, with one loss a chunk."""
    chunks = pd.DataFrame({"dataset": "a", "document": np.arange(40), "tokens": 8, "bytes": 8, "seen": False} | columns)
    losses = {("condition", name): np.ones((40, 8)) * np.reshape(loss, (-1, 1)) for name, loss in losses.items()}
    return made_up(chunks, losses)


@pytest.mark.parametrize(("random", "control", "gain"), [(2.5, "random", 0.5), (4, "off", 1)])
def test_without_a_baseline_the_control_is_the_one_with_the_lower_loss(random, control, gain):
    import matplotlib.pyplot as plt

    evaluation = evaluation_of({"on": 2, "off": 3, "random": random}, read_overlap=0)
    assert evaluation.summary().loc["on", ["against", "gain"]].tolist() == [control, gain]
    assert set(evaluation.by_position().against) == {control}
    ax = evaluation.plot(metric="gain")
    assert control in ax.get_title("left") and control in ax.get_ylabel()
    plt.close(ax.figure)


def test_too_little_text_gives_no_gain_no_interval_and_no_point():
    """Six chunks have no neighbors of their own, and four a low overlap."""
    import matplotlib.pyplot as plt

    evaluation = evaluation_of({"on": 2, "off": 3}, overlap_ratio=[np.nan] * 6 + [0.1] * 4 + [0.4] * 30)
    table = evaluation.by_overlap().xs("on", level="condition")
    assert table.documents.tolist() == [4, 4, 34, 34, 40] and (table.tokens == 8 * table.documents).all()
    assert_allclose(table.gain, [np.nan, np.nan, 1, 1, 1])
    assert table.loss_low.isna().tolist() == table.gain.isna().tolist()
    ax = evaluation.plot("overlap")
    assert_allclose(ax.lines[0].get_ydata(), [np.nan, np.nan, 2, 2, 2])
    plt.close(ax.figure)


def test_a_join_with_overlaps_pairs_each_chunk_with_itself(sample_retro, evaluation):
    overlaps, keys = sample_retro.overlaps("valid", limit=None), ["data_key", "sample_id", "chunk_id"]
    joined = evaluation.chunks.merge(overlaps, on=keys)
    assert len(joined) == len(evaluation.chunks)
    for name in set(overlaps) & set(evaluation.chunks) - set(keys):
        assert joined[f"{name}_x"].tolist() == joined[f"{name}_y"].tolist()
    assert_allclose(joined.overlap_ratio, joined.r)
    assert joined.r.isna().tolist() == (joined.neighbors == 0).tolist() and joined.r.isna().any()


def test_the_browser_and_the_ranking_count_the_same_chunks(sample_retro, models, evaluation):
    browser = sample_retro.browse(model=models[0])
    for number, rows in list(evaluation.chunks.groupby("sample_id"))[:4]:
        browser.sample_id = number
        on, off = (np.average(rows[name], weights=rows.tokens) for name in ("loss_on", "loss_off"))
        assert f"loss {on:.2f} with retrieval, {off:.2f} without" in browser._html.split("wb-sample-loss")[1][:90]


def test_samples_are_ranked_by_gain(evaluation, tokens):
    saved = tokens.assign(gain=tokens.off - tokens.on)
    expected = saved.groupby("sample_id").gain.mean().sort_values()
    for hurt, order in ((True, expected), (False, expected[::-1])):
        table = evaluation.ranked(hurt)
        assert table.sample_id.tolist() == order.index.tolist()
        assert_allclose(table.gain, order, atol=1e-5)
        chunks = saved[saved.sample_id == table.sample_id[0]].groupby("chunk").gain.sum()
        assert table.chunk_id[0] + 1 == (chunks.idxmin() if hurt else chunks.idxmax())


@pytest.mark.parametrize("by", ["next_overlap", "overlap", "position", "neighbors", "retriever", "database_size"])
def test_plots_draw_their_table(evaluation, by):
    import matplotlib.pyplot as plt

    ax, table = evaluation.plot(by), getattr(evaluation, f"by_{by}")()
    ax.figure.canvas.draw()  # "$bm25_$" is no valid mathtext.
    drawn = {line.get_label(): line.get_ydata() for line in ax.lines}
    rows = table.xs("on", level=1) if table.index.nlevels == 2 else table
    assert_allclose(drawn["retrieval on"], rows.loss.where((rows.documents >= 5) & (rows.tokens >= 30)))
    assert "baseline" in drawn and "nats" in ax.get_ylabel()
    plt.close(ax.figure)


def test_a_causal_model_is_evaluated_on_what_explain_shows(sample_retro, models):
    chunks = sample_retro.evaluate(models[1], limit=6).chunks
    assert chunks.sample_id.nunique() == 2
    for number, rows in chunks.groupby("sample_id"):
        table = sample_retro.explain(models[1], number).query("scored and 0 < chunk_id < 4")
        columns = ["loss_on", "loss_off"]
        assert_allclose(rows[columns], table.groupby("chunk_id")[columns].mean(), atol=1e-5)


def test_new_text_is_evaluated_and_a_copied_document_can_be_left_out(sample_corpus, sample_retro, models, tmp_path):
    copied = sample_corpus.text(int(sample_retro.get_db_dataset()[0]["doc_id"]))
    texts = pd.DataFrame({"text": [copied, " ".join(reversed(copied.split()))]})
    new = sample_retro.neighbors_for(
        wb.Corpus.build(texts, tmp_path / "text", sample_retro.tokenizer), tmp_path / "new"
    )
    evaluation = new.evaluate(models[0], allow_seen=True)
    assert set(evaluation.chunks.document[evaluation.chunks.seen]) == {0}
    whole = evaluation.chunks.query("tokens == 32")
    assert (whole.overlap_ratio[whole.document == 0] == 1).all() and whole.overlap_ratio[
        whole.document == 1
    ].max() < 0.5
    clean = evaluation.chunks.query("overlap_ratio <= 0.5")
    expected = np.average(clean.loss_on, weights=clean.tokens)
    assert evaluation.by_overlap([0.5]).loss[0.5, "on"] == pytest.approx(expected)
    with pytest.raises(wb.WorkbenchError, match="hold different valid samples"):
        sample_retro.evaluate(models[0], retrievers={"new": new})


def test_missing_neighbors_leave_the_loss_as_with_retrieval_off(tmp_path):
    corpus = corpus_of_ids(tmp_path / "one", [range(1, 40)], size=50)
    valid = corpus_of_ids(tmp_path / "other", [range(5, 30)], size=50)
    retro = wb.build_retro(corpus, tmp_path / "retro", 4, 16, valid=valid, index="bm25", num_neighbors=2)
    summary = retro.evaluate(tiny_model(retro), "train").summary()
    assert summary.loss["on"] == summary.loss["off"] != summary.loss["random"]
    assert summary.loss_low.isna().all(), "one document gives no interval"
    table = retro.leave_one_out(tiny_model(retro), 0, 0, "train")
    assert table.state.tolist() == ["missing"] * 2 and table.gain.isna().all()


def test_bad_requests_are_refused(sample_retro, models, evaluation):
    for arguments, message in (
        ({"neighbor_counts": [1, 9]}, "neighbor_counts=9 is more than the 6"),
        ({"database_shares": [2]}, "database_shares=2"),
        ({"database_shares": [0.5], "data_key": "train"}, "find themselves"),
        ({"retrievers": [sample_retro]}, "give a dict"),
        ({"limit": 0}, "limit=0"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            sample_retro.evaluate(models[0], **arguments)
    with pytest.raises(wb.WorkbenchError, match="no chunk follows a retrieval"):
        wb.RetroInspector(sample_retro.path, 32).evaluate(models[0])
    with pytest.raises(wb.WorkbenchError, match="pass neighbor_counts="):
        sample_retro.evaluate(models[0], limit=3).by_neighbors()
    with pytest.raises(wb.WorkbenchError, match="against='other'"):
        evaluation.summary("other")
