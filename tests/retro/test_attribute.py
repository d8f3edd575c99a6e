"""``exclude`` equals a database without those documents, and ``attribute`` equals ``exclude``."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import workbench as wb
from tests.retro.models import tiny_model
from tests.support import corpus_of_ids, word_tokenizer
from workbench.inference.exclusion import without


def nats(evaluation):
    return float((evaluation.chunks.loss_on * evaluation.chunks.tokens).sum())


def test_excluding_equals_removing(sample_retro, tmp_path):
    """So many go that the stored neighbors run out, and the database is searched again."""
    model, documents = tiny_model(sample_retro), sample_retro.database.train.documents()[0].ids
    gone = documents[20:][np.arange(len(documents) - 20) % 4 > 0].tolist()
    smaller, options = sample_retro.update(tmp_path / "smaller", remove=gone), {"limit": 45, "neighbor_counts": [5]}
    excluded, removed = sample_retro.evaluate(model, exclude=gone, **options), smaller.evaluate(model, **options)
    assert len(excluded.neighbors) > 30 and not excluded.neighbors.document.isin(gone).any()
    pd.testing.assert_frame_equal(*(each.neighbors.drop(columns="chunk") for each in (excluded, removed)))
    assert_allclose(excluded.chunks.loss_on, removed.chunks.loss_on, atol=1e-5)
    assert_allclose(excluded.by_neighbors().loss, removed.by_neighbors().loss, atol=1e-5)

    # The first training samples keep their text. The deeper search must not find their own documents.
    train, hidden = sample_retro.database.train, [(0, document) for document in gone]
    ours = without(sample_retro.searcher, train, train.read(np.arange(8)), hidden, 6).neighbors[:, :-1]
    theirs = smaller.database.train.read(np.arange(8)).neighbors[:, :-1]
    assert np.array_equal(sample_retro.database.chunks(ours).tokens, smaller.database.chunks(theirs).tokens)


def test_no_condition_reads_an_excluded_document(sample_retro):
    model, documents, read = tiny_model(sample_retro), sample_retro.database.train.documents()[0].ids.tolist(), []
    model.register_forward_pre_hook(lambda _, _a, given: read.append(given.get("neighbor_tokens")), with_kwargs=True)
    options = {"limit": 6, "database_shares": [1], "retrievers": {"same": wb.RetroInspector(sample_retro.path)}}
    evaluation = sample_retro.evaluate(model, exclude=documents[3:], **options)
    chunks = torch.cat([each[:, :2, :, :32].flatten(0, 2) for each in read if each is not None]).tolist()
    table = sample_retro.database.table
    assert len(chunks) > 20 and {*map(tuple, chunks)} <= {*map(tuple, table.tokens[table.owners < 3].tolist())}
    assert f"excluded={len(documents) - 3} database documents" in repr(evaluation)
    for message, exclude in {"no document 99999": [99999], "every document": documents, "is a mask": [True]}.items():
        with pytest.raises(wb.WorkbenchError, match=message):
            sample_retro.evaluate(model, exclude=exclude)


def test_the_recorded_neighbors_are_those_of_the_chunk_before(sample_retro):
    evaluation = sample_retro.evaluate(tiny_model(sample_retro), limit=9)
    assert len(evaluation.neighbors.merge(evaluation.chunks, on=["sample_id", "chunk_id"])) == len(evaluation.neighbors)
    for (sample, chunk), read in evaluation.neighbors.groupby(["sample_id", "chunk_id"]):
        columns = ["chunk", "dataset", "document", "title"]
        assert (
            read[columns].values.tolist()
            == sample_retro.neighbors(sample, chunk - 1, "valid")[columns][:2].values.tolist()
        )


@pytest.mark.parametrize("kind", ["retro", "gpt"])
def test_a_gain_is_the_rise_in_loss_without_the_group(sample_retro, kind):
    model = tiny_model(sample_retro, kind)
    table, whole = sample_retro.attribute(model, limit=6), sample_retro.evaluate(model, limit=6)
    assert table.gain.is_monotonic_decreasing and table.reads.sum() == len(whole.neighbors)
    for row in table.iloc[[0, len(table) // 2, -1]].itertuples():
        rise = nats(sample_retro.evaluate(model, limit=6, exclude=row.group)) - nats(whole)
        assert row.gain == pytest.approx(rise, abs=2e-3) and row.gain != 0


class Copier(transformers.GPT2LMHeadModel):
    """A model that needs no training to read: it favors the token that followed the latest one before."""

    def forward(self, input_ids, **options):
        output = super().forward(input_ids, **options)
        earlier = (input_ids[0, :, None] == input_ids[0, None, :-1]).tril(-1).float()
        output.logits += 8 * (earlier @ torch.eye(self.config.vocab_size)[input_ids[0, 1:]]).clamp(max=1)
        return output


@pytest.mark.parametrize("copies", [0, 3])
def test_a_planted_source_comes_first(tmp_path, copies):
    dice = np.random.default_rng(0)
    database, held = dice.integers(1, 999, (40, 160)).tolist(), dice.integers(1, 999, (3, 63)).tolist()
    held[1][:32] = database[17][64:96]  # A quotation, which is too short to make a near copy.
    database += [[*database[17][:-1], token] for token in range(1, copies + 1)]
    corpus, valid = corpus_of_ids(tmp_path / "corpus", database), corpus_of_ids(tmp_path / "valid", held)
    retro = wb.build_retro(corpus, tmp_path / "retro", 16, 64, valid=valid, index="bm25", num_neighbors=2)
    torch.manual_seed(0)
    model = Copier(transformers.GPT2Config(vocab_size=1000, n_embd=16, n_layer=1, n_head=2)).eval()
    first, second = retro.attribute(model).head(2).itertuples()
    assert (first.document, first.copies, len(first.group)) == (17, copies, copies + 1)
    assert first.gain > 80 > 8 * abs(second.gain)
    if copies:  # Its copies hide it from an ablation of that document alone.
        assert abs(nats(retro.evaluate(model, exclude=[17])) - nats(retro.evaluate(model))) < 1


def test_the_deeper_search_keeps_to_where_and_fields_are_saved(tmp_path):
    dice = np.random.default_rng(0)
    records = [{"text": " ".join(f"w{n}" for n in dice.integers(1, 30, 31)), "year": year} for year in range(60)]
    corpus = wb.Corpus.build(records, tmp_path / "corpus", word_tokenizer(40), 1, keep=["year"])
    retro = wb.build_retro(
        corpus, tmp_path / "retro", 16, 32, 0.2, "tfidf-8", num_neighbors=2, where="neighbor.year < query.year"
    )
    model = tiny_model(retro)
    gone = retro.evaluate(model).neighbors
    evaluation = wb.Evaluation.open(retro.evaluate(model, exclude=gone).save(tmp_path / "saved"))
    read = evaluation.neighbors.merge(evaluation.chunks, on=["sample_id", "chunk_id"], suffixes=("", "_scored"))
    assert len(read) > 8 and (read.document < read.year).all() and not read.document.isin(gone.document).any()
    assert len(evaluation.by_field("year", edges=[30])) == 6
    with pytest.raises(wb.WorkbenchError, match="compares each neighbor with the query's fields"):
        wb.InContext(retro)


@pytest.mark.slow
def test_megatrons_directory_is_ablated_and_read(shared):
    retro = wb.RetroInspector(shared / "megatron-data/retro-workdir", embedder="tfidf")
    model, options = tiny_model(retro), {"limit": 6, "allow_seen": True}
    table, whole = retro.attribute(model, **options), retro.evaluate(model, **options)
    ablated = retro.evaluate(model, exclude=table.group[0], **options)
    assert table.gain[0] == pytest.approx(nats(ablated) - nats(whole), abs=2e-3)
    bare = retro.evaluate(model, exclude=whole.neighbors, **options)
    assert len(bare.neighbors) == len(whole.neighbors) and bare.neighbors.merge(table, on=["dataset", "document"]).empty
    methods = {"Retro": wb.CrossAttention(retro), "in context": wb.InContext(retro, 16)}
    scores = wb.perplexity(model, " ".join(map(retro.get_db_chunk_text, range(3))), methods, allow_seen=True)
    assert set(scores.evidence.method) == set(methods)
