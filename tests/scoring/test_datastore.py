import copy
import shutil
from collections import namedtuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from tests.retro.models import transformers_model
from workbench.scoring import datastore as building


def nearest(datastore, queries, k):
    distances = torch.cdist(torch.tensor(queries).double(), torch.tensor(datastore.keys).double()).square().numpy()
    return np.sort(distances)[:, :k], distances


@pytest.fixture
def queries(datastore):
    return datastore.keys[::97].astype(np.float32) * 1.2 + np.random.default_rng(0).normal(0, 0.2, 32).astype(
        np.float32
    )


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])  # Any name but "cpu" takes the path of a GPU.
def test_exact_search_is_by_distance(datastore, queries, device):
    assert_allclose(datastore.search(queries, 20, device=device)[0], nearest(datastore, queries, 20)[0], rtol=1e-4)


def test_another_index_keeps_the_keys_and_gives_exact_distances(ours, train, datastore, queries, tmp_path):
    out = shutil.copytree(datastore.path, tmp_path / "store")
    written = (out / "keys.npy").stat().st_ino
    with pytest.raises(wb.WorkbenchError, match="index was 'exact'"):
        wb.Datastore.build(ours, train, out, index="IVF8,SQ4")
    opened = wb.Datastore.open(out)
    compressed = wb.Datastore.build(ours, train, out, index="IVF8,SQ4", overwrite=True)
    (found, rows), (best, every) = compressed.search(queries, 10), nearest(datastore, queries, 10)
    assert_allclose(found, np.take_along_axis(every, rows, 1), rtol=1e-4)
    assert (found <= best[:, -1:] * 1.0001).mean() > 0.9 and (out / "keys.npy").stat().st_ino == written
    assert compressed.summary().value["recall@10"] >= 0.96
    with pytest.raises(wb.WorkbenchError, match="was rebuilt"):
        opened.search(queries)


def test_shards_change_nothing_and_an_interrupted_build_resumes(ours, train, datastore, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "_SHARD_ROWS", 70)  # Less than a window, so that some shards are empty.
    part, passes = train.select(range(4)), []

    def count(*_):
        passes.append(1)
        if len(passes) == 5:
            raise KeyboardInterrupt

    with ours.register_forward_hook(count):
        with pytest.raises(KeyboardInterrupt):
            wb.Datastore.build(ours, part, tmp_path / "resumed")
        with pytest.raises(wb.WorkbenchError, match="unfinished"):
            wb.Datastore.open(tmp_path / "resumed")
        resumed = wb.Datastore.build(ours, part, tmp_path / "resumed")
    assert_array_equal(resumed.keys, datastore.keys[: part.num_tokens - 4])
    assert len(passes) <= 2 + sum(1 + max(-((97 - length) // 48), 0) for length in part.lengths)


@pytest.mark.slow
def test_two_workers_write_the_same_keys(folder, sample_corpus, tmp_path):
    blend = wb.Blend({"a": (sample_corpus.select(range(90)), 1), "b": (sample_corpus.select(range(90, 200)), 1)})
    one, two = (wb.Datastore.build(folder, blend, tmp_path / str(count), workers=count) for count in (1, 2))
    assert len(one) > building._SHARD_ROWS and one.fingerprint == two.fingerprint
    assert two.passage(len(two) - 1)[4:6] == ("b", 109)


def test_a_llamas_key_is_the_input_of_its_last_feed_forward_layer(sample_retro, train, tmp_path):
    llama, found = transformers_model(sample_retro, "llama"), []
    with llama.model.layers[-1].post_attention_layernorm.register_forward_hook(lambda *given: found.append(given[2])):
        llama(torch.tensor(train[0].astype(np.int64))[None])
    llama.save_pretrained(tmp_path / "llama")
    for name, model in (("theirs", llama), ("ours", tmp_path / "llama")):
        keys = wb.Datastore.build(model, train.select([0]), tmp_path / name).keys
        assert_allclose(keys, found[0][0, :-1].detach(), atol=4e-3)


def test_what_cannot_be_built_is_refused_before_any_work(ours, train, datastore, tmp_path, monkeypatch):
    with pytest.raises(wb.WorkbenchError, match="cannot search by distance"):
        wb.Datastore.build(ours, train, tmp_path / "store", index="bm25")
    with pytest.raises(wb.WorkbenchError, match="window was 96 and is now 32"):
        wb.Datastore.build(ours, train, datastore.path, 32)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(100_000))
    with pytest.raises(wb.WorkbenchError, match=rf"{len(datastore):,} keys \({datastore.keys.nbytes / 1e6:.1f} MB"):
        wb.Datastore.build(ours, train, tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_it_serves_its_model_in_any_form_and_no_other(ours, theirs, datastore, texts):
    methods = {"it": wb.KNNLM(datastore, 8)}
    assert_allclose(
        *(wb.perplexity(each, texts[0][:60], methods, allow_seen=True).tokens.it for each in (ours, theirs)), atol=1e-4
    )
    swapped = copy.deepcopy(theirs)  # It has the same numbers in other places.
    swapped.transformer.h[0].mlp, swapped.transformer.h[1].mlp = (
        swapped.transformer.h[1].mlp,
        swapped.transformer.h[0].mlp,
    )
    with pytest.raises(wb.WorkbenchError, match="keys of another model"):
        wb.perplexity(swapped, texts[0], methods)
