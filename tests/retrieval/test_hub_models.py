"""Which models may embed, and which files of theirs are read. The hub is a cache in a temporary folder, and offline."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import workbench as wb
from tests.support import corpus_of_ids, snapshot, word_tokenizer

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40
TEXTS = ["w1 w2 w3", "w4 w5", "w6"]
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
RECIPE = {
    "modules.json": [
        {"name": kind, "type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in (("Transformer", ""), ("Pooling", "1_Pooling"))
    ],
    "1_Pooling/config.json": {"word_embedding_dimension": 8, "pooling_mode_cls_token": True},
    "config_sentence_transformers.json": {"similarity_fn_name": "dot"},
    "sentence_bert_config.json": {},
}


def save(folder, kind=transformers.BertModel, seed=0, recipe=RECIPE):
    """Returns the hidden state of each text's first token, as transformers computes it."""
    torch.manual_seed(seed)
    model, tokenizer = kind(transformers.BertConfig(**SIZES)).eval(), word_tokenizer(20)
    model.save_pretrained(folder)
    tokenizer.save(folder)
    for name, content in recipe.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    with torch.no_grad():
        return np.stack([model.base_model(torch.tensor([tokenizer.encode(text)]))[0][0, 0] for text in TEXTS])


def embed(embedder, out, **options):
    return wb.IndexBuilder(embedder, TEXTS, out, **options).build_and_save_index()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "hub" / "models--some--model" / "refs").mkdir(parents=True)
    return folder.parent


def publish(cache, commit, **options):
    (cache / "refs" / "main").write_text(commit)
    return save(cache / "snapshots" / commit, **options)


@pytest.mark.parametrize("name", [*RECIPE, "tokenizer_config.json"])
def test_a_file_that_cannot_be_asked_for_is_not_taken_to_be_absent(tmp_path, cache, name):
    expected = publish(cache, OLD)
    np.testing.assert_allclose(embed(NAME, tmp_path / "whole").vectors, expected, atol=1e-5)
    (cache / "snapshots" / OLD / name).unlink()
    with pytest.raises(wb.WorkbenchError, match=f"only partly cached: its {name}.*HF_HUB_OFFLINE"):
        embed(NAME, tmp_path / "part")


def test_the_caches_list_of_files_tells_a_whole_snapshot_from_a_partial_one(tmp_path, cache):
    publish(cache, OLD, recipe={})
    names = [file.name for file in (cache / "snapshots" / OLD).iterdir()] + ["pytorch_model.bin", "onnx/model.onnx"]
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in names}}
    (cache / "trees").mkdir()
    (cache / "trees" / f"{OLD}.json").write_text(json.dumps(listing))
    assert wb.load_embedder(NAME).name == NAME
    (cache / "snapshots" / OLD / "model.safetensors").unlink()
    with pytest.raises(wb.WorkbenchError, match=r"only partly cached: its model\.safetensors"):
        wb.load_embedder(NAME)


def test_what_the_hub_said_was_absent_is_known_offline(tmp_path, hub, monkeypatch):
    """E5 has no config_sentence_transformers.json."""
    online = wb.load_embedder(hub("intfloat/e5-small-v2"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert wb.load_embedder("intfloat/e5-small-v2").fingerprint == online.fingerprint


@pytest.mark.parametrize("old_is_cached", [True, False])
def test_a_new_commit_with_the_same_files_strands_nothing(tmp_path, cache, old_is_cached):
    corpus = corpus_of_ids(tmp_path / "corpus", [[n, n + 1] for n in range(1, 18)])
    expected = publish(cache, OLD)
    embed(NAME, tmp_path / "out/vectors"), wb.build_retro(corpus, tmp_path / "out/retro", embedder=NAME)
    before = snapshot(tmp_path / "out")
    publish(cache, NEW)
    if not old_is_cached:
        shutil.rmtree(cache / "snapshots" / OLD)
    opened = wb.Retriever(TEXTS, tmp_path / "out/vectors")
    for retriever in (opened, wb.Retriever.build(NAME, TEXTS, tmp_path / "out/vectors")):
        np.testing.assert_allclose(retriever.search("w6").sort_values("row").score, expected @ expected[2], rtol=1e-4)
    assert len(wb.build_retro(corpus, tmp_path / "out/retro", embedder=NAME).search("w3", 2)) == 2
    assert snapshot(tmp_path / "out") == before


def test_queries_are_embedded_by_the_recorded_commit(tmp_path, cache):
    expected = publish(cache, OLD)
    embed(NAME, tmp_path / "out")
    changed = publish(cache, NEW, seed=1)
    np.testing.assert_allclose(wb.Embeddings(tmp_path / "out").embedder.on("cpu").embed(TEXTS), expected, atol=1e-5)
    with pytest.raises(wb.WorkbenchError, match="the embedder has changed"):
        embed(NAME, tmp_path / "out")
    np.testing.assert_allclose(embed(NAME, tmp_path / "out", overwrite=True).vectors, changed, atol=1e-5)


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "BertForQuestionAnswering"])
@pytest.mark.parametrize("declared", [True, False])
def test_a_model_with_a_task_head_is_no_embedder(tmp_path, kind, declared):
    save(folder := tmp_path / "model", getattr(transformers, kind), recipe={})
    if not declared:
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {"architectures": None}))
    with pytest.raises(wb.WorkbenchError, match="cross-encoder or another model with a task's head"):
        embed(folder, tmp_path / "out")
    expected = save(folder, getattr(transformers, kind))  # With a pooling module, it is published as an embedder.
    np.testing.assert_allclose(embed(folder, tmp_path / "out").vectors, expected, atol=1e-5)


def test_untrained_weights_are_refused(tmp_path):
    save(tmp_path / "model", transformers.BertForMaskedLM, recipe={})
    with pytest.raises(wb.WorkbenchError, match=r"no trained weights for .*partly random"):
        embed(wb.as_biencoder(tmp_path / "model", projection=4), tmp_path / "out")


def test_a_local_model_that_changes_under_an_open_retriever(tmp_path):
    save(tmp_path / "model")
    retriever = wb.Retriever.build(tmp_path / "model", TEXTS, tmp_path / "model/vectors")
    assert len(wb.Retriever(TEXTS, tmp_path / "model/vectors").search("w1")) == 3
    save(tmp_path / "model", seed=1)
    with pytest.raises(wb.WorkbenchError, match="changed since it was opened"):
        retriever.search("w1")


@pytest.mark.parametrize("revision", ["v1", OLD, OLD[:7]])
def test_a_name_may_end_in_a_revision(tmp_path, cache, revision):
    expected, name, older = publish(cache, OLD), f"{NAME}@{revision}", cache / "snapshots" / OLD
    (cache / "refs" / "v1").write_text(OLD)
    publish(cache, NEW, seed=1)
    assert wb.Checkpoint(name).path == older != wb.Checkpoint(NAME).path
    assert wb.Tokenizer.load(name).fingerprint == wb.Tokenizer.load(older).fingerprint
    embed(name, tmp_path / "out")
    np.testing.assert_allclose(wb.Embeddings(tmp_path / "out").embedder.on("cpu").embed(TEXTS), expected, atol=1e-5)
    with pytest.raises(wb.WorkbenchError, match=f"{NAME}@v2"):
        wb.Checkpoint(f"{NAME}@v2")
