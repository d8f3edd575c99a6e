"""Choosing a device, and training on one that compiles each step. torch's "lazy" device does that on the CPU."""

import warnings

import numpy as np
import pytest
import torch

import workbench as wb
from tests.train.support import assert_same_curves, fit_here, fit_together, make_trainer, tiny
from workbench.cli.doctor import describe_devices
from workbench.errors import InvalidValue
from workbench.launch import devices
from workbench.train import CausalLM, MaskedLM, RetroLM
from workbench.train.longformer import choose_device


def counting(base):
    """It logs how many programs have been compiled, and how many values have been read back."""

    class Counting(base):
        def train_step(self, engine, batches):
            from torch._lazy import metrics

            assert next(engine.model.parameters()).device.type == "lazy"
            counted = {name: metrics.counter_value(name) for name in metrics.counter_names()}
            counts = {"compiled": counted.get("UncachedCompile", 0)}
            counts["read"] = sum(counted.get(f"aten::{name}", 0) for name in ("_local_scalar_dense", "nonzero"))
            return super().train_step(engine, batches) | {name: (count, 1) for name, count in counts.items()}

    return {"device": "lazy", "objective": Counting}


@pytest.mark.slow
def test_a_compiling_device_gives_the_cpus_losses_and_stops_compiling(corpus, tmp_path):
    retro = wb.build_retro(corpus, tmp_path / "data", 8, 16, index="bm25", workers=1)
    cases = {
        "gpt": (CausalLM, corpus, tiny(layers=1)),
        "bert": (MaskedLM, corpus, tiny("bert", layers=1)),
        "retro": (RetroLM, retro, tiny("retro", layers=1, cross_attention="shared")),
    }
    settings = {"train_steps": 16, "log_every": 4, "val_every": 16, "micro_batch_size": 4}
    lazy = {n: make_trainer(d, tmp_path / n, m, None, counting(base), **settings) for n, (base, d, m) in cases.items()}
    assert len({int((lazy["bert"].batch(step)["labels"][:4] >= 0).sum()) for step in range(9, 16)}) > 2
    for name, run in fit_together(lazy).items():
        _, data, model = cases[name]
        assert_same_curves(run, fit_here(make_trainer(data, tmp_path / f"{name}-cpu", model, **settings)))
        counts = run.metrics.set_index("step")
        assert 0 < counts.compiled[8] == counts.compiled[16], name
        # Only the two logged steps in between read values: the loss, its count, and the gradient's norm of each step.
        assert counts.read[16] - counts.read[8] == 8 * 3, name


def test_fixed_shapes_keep_every_masked_position(corpus, tmp_path):
    objective = make_trainer(corpus, tmp_path, "bert").objective
    objective.fixed_shapes, sizes = True, set()
    for share in (0, 0.1, 0.15, 0.2, 0.9):
        labels = torch.from_numpy(np.where(np.random.default_rng(0).random((8, 128)) < share, 7, -100))
        positions = objective.prepare({"labels": labels, "real": torch.ones(8, dtype=torch.bool)})["positions"]
        assert (labels.flatten()[positions] == 7).sum() == (labels == 7).sum() and len(set(positions.tolist())) == len(
            positions
        )
        sizes.add(len(positions))
    assert sizes == {253, 1024}


@pytest.fixture
def pretend(monkeypatch):
    """Have torch report ``count`` devices of a kind, which work or do not."""

    def report(kind, count, works=True):
        def available():
            if not works:
                warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old.", stacklevel=1)
            return works

        monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(torch.accelerator, "is_available", available)

    return report


@pytest.mark.filterwarnings("ignore:CUDA initialization")
def test_a_gpu_with_too_old_a_driver_is_not_chosen_and_the_doctor_says_why(pretend):
    pretend("cuda", 2, works=False)
    assert devices.resolve_device("auto") == "cpu"
    with pytest.raises(InvalidValue, match=r"can use 0.*workbench doctor"):
        devices.resolve_device("cuda")
    with pytest.raises(RuntimeError, match=r"2 cuda device.*driver on your system is too old"):
        describe_devices()


@pytest.mark.parametrize(
    ("kind", "count", "ranks", "chosen"),
    [("cuda", 2, 2, "cuda"), ("xpu", 1, 1, "xpu"), ("hpu", 8, 8, "hpu"), ("mps", 1, 1, "mps"), ("mps", 1, 2, "cpu")],
)
def test_auto_takes_whatever_accelerator_torch_has(pretend, kind, count, ranks, chosen):
    pretend(kind, count)
    assert devices.resolve_device("auto", ranks) == devices.resolve_device(chosen, ranks) == chosen
    with pytest.raises(InvalidValue, match="'gpu' is not known"):
        devices.resolve_device("gpu")


@pytest.mark.parametrize("has_bf16", [True, False])
def test_only_a_new_run_takes_its_precision_from_the_device(pretend, monkeypatch, corpus, tmp_path, has_bf16):
    fit_here(make_trainer(corpus, tmp_path / "old"), until=2)
    pretend("cuda", 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation)
    new, old = (make_trainer(corpus, tmp_path / name, options={"device": "auto"}) for name in ("new", "old"))
    assert (new.device, new.objective.config.precision) == ("cuda", "bf16" if has_bf16 else "fp32")
    assert old.config.precision == "fp32"


def test_longformers_counts_choose_the_device():
    assert [choose_device(*counts) for counts in ((0, None), (0, 8))] == [("cpu", 0), ("tpu", 8)]
    with pytest.raises(InvalidValue, match="two kinds"):
        choose_device(1, 8)


def test_saving_a_checkpoint_opens_no_stream_on_a_gpu(corpus, tmp_path, monkeypatch):
    """torch's writer would open one on the saving thread's current GPU, which is GPU 0 in every rank."""
    from torch.distributed.checkpoint import filesystem

    write, thresholds = filesystem._write_files_from_queue, []
    monkeypatch.setattr(
        filesystem, "_write_files_from_queue", lambda **k: thresholds.append(k["inflight_threshhold"]) or write(**k)
    )
    assert fit_here(make_trainer(corpus, tmp_path), until=1).last and thresholds == [0]
