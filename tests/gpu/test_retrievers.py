"""ICT training and embedding on each kind of device, against the CPU in fp32.

The CUDA cases skip without a GPU; the same bodies run on the CPU. They need no network, Jupyter, faiss or shared data.
"""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.train.support import assert_same_curves, fit_here, fit_together, make_trainer, tiny, wait_for
from workbench.corpus import ICTBlocks
from workbench.notebook.sample import sample_documents
from workbench.retrieval.embedders.biencoder import BiEncoderEmbedder
from workbench.retrieval.indexes import Filter, Queries, exact
from workbench.retrieval.indexes.exact import open_exact

MODELS = {
    "transformer": tiny("biencoder", layers=1, pooling="mean", max_positions=512),
    "bag": tiny("biencoder", tower="bag", shared_towers=True),
}


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    out = tmp_path_factory.mktemp("corpus")
    return ICTBlocks(wb.Corpus.build(sample_documents(), out, None, 1, vocab_size=1001, engine="tokenizers"), 48)


def trainer(blocks, out, name, device="cpu", layout=None, **settings):
    return make_trainer(blocks, out, MODELS[name], layout, {"device": device}, seq_length=None, lr=1e-3, **settings)


@pytest.fixture(scope="module")
def reference(blocks, tmp_path_factory):
    return {name: fit_here(trainer(blocks, tmp_path_factory.mktemp(name), name)) for name in MODELS}


def test_ict_in_each_precision(device, blocks, reference, tmp_path):
    trainers = {
        (name, precision, micro): trainer(
            blocks, tmp_path / f"{name}{precision}{micro}", name, device, precision=precision, micro_batch_size=micro
        )
        for name in MODELS
        for precision, micro in (("fp32", 2), ("bf16", 8), ("bf16", 2), ("fp16", 2))
    }
    for (name, precision, _), run in fit_together(trainers).items():
        expected = reference[name]
        if precision == "fp16" and run.metrics.loss_scale.min() < 2**16:  # It overflowed, and skipped those updates.
            assert run.metrics.loss[0] == pytest.approx(expected.metrics.loss[0], abs=0.01)
            assert run.metrics.val_loss.dropna().is_monotonic_decreasing and np.isfinite(run.metrics.grad_norm.iloc[-1])
        else:
            assert_same_curves(run, expected, 2e-3 if precision == "fp32" else 0.1, ("loss", "val_loss"))


def test_negatives_are_gathered_over_two_gpus(blocks, reference, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    layouts = {"dp": wb.Layout(dp=2), "tp": wb.Layout(tp=2)}
    trainers = {
        key: trainer(blocks, tmp_path / key, "transformer", "cuda", layouts[key], precision="fp32") for key in layouts
    }
    for run in fit_together(trainers).values():
        assert_same_curves(run, reference["transformer"], 2e-3)


@pytest.mark.parametrize("name", ["transformer", "bag", "hub"])
def test_dumps_follow_the_cpu(device, blocks, reference, tmp_path, name):
    if name == "hub":
        import transformers

        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
        transformers.BertModel(transformers.BertConfig(vocab_size=1001, **sizes)).save_pretrained(tmp_path / "hub")
        blocks.tokenizer.save(tmp_path / "hub")
    embedder = tmp_path / "hub" if name == "hub" else reference[name]
    expected = wb.IndexBuilder(embedder, blocks, tmp_path / "cpu", dump=True, device="cpu").build_and_save_index()
    builder = wb.IndexBuilder(embedder, blocks, tmp_path / "half", None, 50, dump=True, dtype="float16", device=device)
    for key, found in builder.build_and_save_index().dump.items():
        tolerance = 0.02 * np.abs(expected.dump[key]).max() if key.endswith("logits") else 0
        np.testing.assert_allclose(found, expected.dump[key], atol=tolerance, rtol=0, err_msg=key)


@pytest.mark.parametrize("by_distance", [False, True])
@pytest.mark.parametrize("memory", [0, 50_000, 10**9])
def test_exact_search_in_half_precision_equals_brute_force(device, monkeypatch, by_distance, memory):
    monkeypatch.setattr(exact, "_ROWS_AT_ONCE", 128)
    assert exact.free_memory(device) > 0
    monkeypatch.setattr(exact, "free_memory", lambda _: memory)
    random = np.random.default_rng(0)
    vectors, queries = (1000 * random.normal(size=(rows, 32)).astype(np.float32) for rows in (900, 40))
    search = open_exact(vectors, f"{device}:0", by_distance)  # Any name but "cpu" takes the path of a GPU.
    costs = np.square(queries[:, None] - vectors).sum(2) if by_distance else -queries @ vectors.T
    for _ in range(2):  # The second search reads the blocks that stayed on the device.
        assert np.array_equal(search(Queries(queries), 5, Filter())[1], np.argsort(costs)[:, :5])
    assert sum(block.nbytes for block, _ in search.propose._kept.values()) <= memory / 2


def test_tokenizing_and_writing_overlap_the_model(device, blocks, reference, tmp_path, monkeypatch):
    """The first pass of the model waits until another shard has been tokenized, which only another thread can do."""
    expected = wb.IndexBuilder(reference["bag"], blocks, tmp_path / "one", device="cpu").build_and_save_index()
    tokenize, forward, shards = BiEncoderEmbedder.block_tokens, BiEncoderEmbedder._forward, set()

    def counted(self, blocks, rows, queries=False):
        shards.add(rows[0])
        return tokenize(self, blocks, rows, queries)

    def patient(self, ids, mask, queries):
        if len(ids) > 1:
            wait_for(lambda: len(shards) > 1, 20)
        return forward(self, ids, mask, queries)

    for name, value in {"block_tokens": counted, "_forward": patient, "shard_rows": 64}.items():
        monkeypatch.setattr(BiEncoderEmbedder, name, value)
    monkeypatch.setattr(wb.IndexBuilder, "_placement", lambda *_: (f"{device}:0", 1))
    found = wb.IndexBuilder(reference["bag"], blocks, tmp_path / "three").build_and_save_index()
    assert len(shards) > 3
    np.testing.assert_allclose(found.vectors, expected.vectors, atol=1e-4)
