"""Retro on each kind of device. The CUDA cases skip without a GPU; the same bodies run on the CPU."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.gpu.test_training import assert_roughly_the_same, watched
from tests.train.support import assert_same_curves, fit_here, fit_together, make_trainer, sentences, tiny
from workbench.train import RetroLM

MODEL = tiny("retro", retro_layers=(1, 2), encoder_layers=1)


@pytest.fixture(scope="module")
def retro(tmp_path_factory):
    """Its words are in random order, so that the training text does not quote the validation text."""
    rng = np.random.default_rng(0)
    documents = [{"text": " ".join(rng.permutation(text.split()))} for text in sentences(200)]
    corpus = wb.Corpus.build(documents, tmp_path_factory.mktemp("corpus"), None, 1, vocab_size=301, engine="tokenizers")
    return wb.build_retro(corpus, tmp_path_factory.mktemp("retro"), 4, 16, index="exact", num_neighbors=2, workers=1)


@pytest.fixture(scope="module")
def reference(retro, tmp_path_factory):
    return fit_here(make_trainer(retro, tmp_path_factory.mktemp("reference"), MODEL))


def test_training_follows_the_cpu_in_fp32_and_never_waits_for_the_device(device, retro, reference, tmp_path):
    cases = {
        "fp32": {"precision": "fp32", "activation_checkpointing": True},
        "bf16": {"precision": "bf16", "compile": device == "cuda"},
        "fp16": {"precision": "fp16"},
    }
    trainers = {
        name: make_trainer(retro, tmp_path / name, MODEL, None, {"device": device}, **settings)
        for name, settings in cases.items()
    }
    quiet = {"log_every": 10, "val_every": 10, "loader_workers": 1}
    trainers["watched"] = make_trainer(retro, tmp_path / "watched", MODEL, None, watched(RetroLM, device), **quiet)
    runs = fit_together(trainers)
    assert_same_curves(runs["fp32"], reference, 1e-3, ("loss", "grad_norm", "val_loss", "val_loss_off"))
    assert_roughly_the_same(runs["bf16"], reference)
    assert_roughly_the_same(runs["fp16"], reference)
    assert runs["watched"].state == "finished"


def test_two_devices_in_bf16(device, retro, reference, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    layouts = [wb.Layout(tp=2), wb.Layout(pp=2), wb.Layout(dp=2, sharded=True)]
    trainers = {
        n: make_trainer(retro, tmp_path / str(n), MODEL, layout, {"device": device}, precision="bf16")
        for n, layout in enumerate(layouts)
    }
    for run in fit_together(trainers).values():
        assert_roughly_the_same(run, reference)


def test_explaining_evaluating_and_generating_agree_with_the_cpu(device, retro, reference, tmp_path):
    gpt = fit_here(make_trainer(retro, tmp_path, MODEL.replace(kind="gpt"), train_steps=2))
    for run in (reference, gpt):
        on_cpu = wb.load_model(run.last)
        columns = ["loss_on", "loss_off", "attention"]
        ours, theirs = retro.explain(run, 0, device=device), retro.explain(on_cpu, 0)
        np.testing.assert_allclose(ours[columns], theirs[columns], atol=1e-3)
        ours, theirs = (retro.evaluate(on_cpu, limit=12, device=name).summary() for name in (device, "cpu"))
        np.testing.assert_allclose(ours.loss, theirs.loss, atol=1e-3)
        ours, theirs = (retro.generate(on_cpu, "a b", 12, temperature=0, device=name) for name in (device, "cpu"))
        assert ours.text == theirs.text and next(on_cpu.parameters()).device.type == "cpu"
