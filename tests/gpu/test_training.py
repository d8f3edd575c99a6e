"""Precisions, compilation and collectives on each kind of device.

The CUDA cases skip without a GPU; the same bodies run on the CPU. They need no network, Jupyter, faiss or shared data.
"""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.train.support import assert_same_curves, fit_here, fit_together, make_trainer, tiny
from workbench import launch
from workbench.train import CausalLM, MaskedLM

KINDS = ("gpt", "bert")


@pytest.fixture(scope="module")
def reference(corpus, tmp_path_factory):
    """One CPU process in fp32."""
    return {kind: fit_here(make_trainer(corpus, tmp_path_factory.mktemp(kind), kind)) for kind in KINDS}


def assert_roughly_the_same(run, expected):
    assert_same_curves(run, expected, 0.03, ("loss", "val_loss"))
    assert np.abs(run.metrics.loss - expected.metrics.loss).max() > 1e-5, "it did not compute in 16 bits"
    np.testing.assert_allclose(run.metrics.grad_norm, expected.metrics.grad_norm, rtol=0.1)


def test_precisions_follow_the_cpu_in_fp32(device, corpus, reference, tmp_path):
    trainers = {
        (kind, precision): make_trainer(
            corpus, tmp_path / kind / precision, kind, None, {"device": device}, precision=precision
        )
        for kind in KINDS
        for precision in ("fp32", "bf16", "fp16")
    }
    for (kind, precision), run in fit_together(trainers).items():
        if precision == "fp32":
            assert_same_curves(run, reference[kind], 1e-3)
        else:
            assert_roughly_the_same(run, reference[kind])


def test_a_new_run_takes_bf16_where_the_device_has_it_and_an_old_one_keeps_its_own(device, corpus, tmp_path):
    def trainer(name, **settings):
        return make_trainer(corpus, tmp_path / name, "gpt", None, {"device": device}, **settings)

    has_bf16 = device == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    assert trainer("new").config.precision == ("bf16" if has_bf16 else "fp32")
    fit_together({name: trainer(name, precision=name) for name in ("fp32", "fp16")}, {"fp32": 2, "fp16": 2})
    assert [trainer(name).config.precision for name in ("fp32", "fp16")] == ["fp32", "fp16"]


class Steep(CausalLM):
    """Its gradients overflow fp16 until the loss scale has come down."""

    def forward(self, engine, batch):
        return {"loss": super().forward(engine, batch)["loss"] * 1000}


def test_fp16_skips_overflows_and_resumes_with_its_scale(device, corpus, tmp_path):
    options, model = {"device": device, "objective": Steep}, tiny(dropout=0.1)
    whole, broken = (
        make_trainer(corpus, tmp_path / n, model, None, options, precision="fp16", train_steps=20) for n in "ab"
    )
    broken.fit(until=12)
    runs = fit_together({"whole": whole, "broken": broken})
    metrics = runs["whole"].metrics
    skipped = metrics.grad_norm.isna()
    assert skipped[0] and not skipped.iloc[-1] and metrics.loss.iloc[-1] < 0.97 * metrics.loss[0]
    assert metrics.loss_scale.tolist() == (2**16 / 2 ** skipped.cumsum()).tolist()
    assert_same_curves(runs["broken"], runs["whole"], 1.0, ("loss", "loss_scale"))  # Of losses near 5,000.


def test_compiled_and_recomputed_layers_give_the_same_curves(device, corpus, reference, tmp_path):
    cases = {"bert": {"activation_checkpointing": True, "precision": "fp32"}}
    cases |= {"gpt": {"precision": "bf16"}} if device == "cuda" else {}
    trainers = {
        kind: make_trainer(corpus, tmp_path / kind, kind, None, {"device": device}, compile=True, **settings)
        for kind, settings in cases.items()
    }
    for kind, run in fit_together(trainers).items():
        if kind == "bert":
            assert_same_curves(run, reference[kind], 1e-3)
        else:
            assert_roughly_the_same(run, reference[kind])


def test_two_devices_in_bf16(device, corpus, reference, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    layouts = [wb.Layout(tp=2), wb.Layout(pp=2), wb.Layout(dp=2), wb.Layout(dp=2, sharded=True)]
    trainers = {
        (kind, n): make_trainer(corpus, tmp_path / kind / str(n), kind, layout, {"device": device}, precision="bf16")
        for kind in KINDS
        for n, layout in enumerate(layouts)
    }
    for (kind, _), run in fit_together(trainers).items():
        assert_roughly_the_same(run, reference[kind])


def test_a_process_group_reduces_on_the_device_and_on_the_host(device):
    def work(worker):
        totals = [torch.ones(1, device=worker.device), torch.ones(1)]
        for total in totals:
            torch.distributed.all_reduce(total)
        return [total.item() for total in totals]

    ranks = torch.cuda.device_count() if device == "cuda" else 2
    assert launch.run(work, ranks=ranks, distributed=True, device=device) == [[ranks, ranks]] * ranks


def watched(base, device):
    """Between the start of step 4 and that of step 8, none of which is logged, no value is read from the device."""

    class Watched(base):
        def train_step(self, engine, batches):
            if engine.step == 4:
                self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
                self.profiler.start()
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error" if 4 <= engine.step < 8 else "default")
            if engine.step == 8:
                self.profiler.stop()
                names = [event.name for event in self.profiler.events() if event.cpu_parent is None]
                assert names.count("aten::_fused_adamw_") == 8
                assert not {"aten::item", "aten::is_nonzero", "aten::masked_select"} & set(names)
            return super().train_step(engine, batches)

    return {"device": device, "objective": Watched}


def test_a_step_never_waits_for_the_device(device, corpus, tmp_path):
    trainers = {
        kind: make_trainer(
            corpus, tmp_path / kind, kind, None, watched(base, device), log_every=10, val_every=10, loader_workers=1
        )
        for kind, base in zip(KINDS, (CausalLM, MaskedLM), strict=True)
    }
    assert [run.state for run in fit_together(trainers).values()] == ["finished"] * 2
