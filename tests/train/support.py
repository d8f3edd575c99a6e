"""Tiny data and models, and ways to run trainers without paying for a launch each."""

import gc
import importlib
import random
import threading

import numpy as np
import pandas as pd
import psutil
import torch

import workbench as wb
from tests.support import wait_for
from workbench import launch, store
from workbench.launch.worker import is_alive
from workbench.train.loop import _Loop


def sentences(count, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdefghiklmnoprstu", k=rng.randint(2, 8))) for _ in range(60)]
    starts = [(rng.randrange(60), rng.randint(5, 30)) for _ in range(count)]
    return [" ".join(words[(first + 7 * n) % 60] for n in range(length)) + "." for first, length in starts]


def make_corpus(folder, documents=200, **options):
    """Its vocabulary of 301 is divided by no tensor-parallel size."""
    options = {"tokenizer": None, "vocab_size": 301, "workers": 1} | options
    return wb.Corpus.build(pd.DataFrame({"text": sentences(documents)}), folder, **options)


def tiny(kind="gpt", **settings):
    return wb.ModelConfig(**{"kind": kind, "layers": 2, "hidden": 32, "heads": 4, "init_std": 0.1} | settings)


def make_trainer(data, out, model="gpt", layout=None, options=None, **settings):
    defaults = {"train_steps": 10, "global_batch_size": 8, "micro_batch_size": 2, "seq_length": 16, "lr": 5e-3}
    defaults |= {"warmup_steps": 2, "log_every": 1, "val_every": 5, "val_samples": 7, "save_every": 0}
    model = tiny(model) if model in ("gpt", "bert") else model
    return wb.Trainer(
        model, data, out, wb.TrainConfig(**defaults | settings), layout, **{"device": "cpu"} | (options or {})
    )


def _assignment(trainer, until):
    with store.writer_lock(trainer.out):
        return trainer._prepare(until or trainer.config.train_steps)


def _run_all(worker, assignments):
    for assignment in assignments:
        _Loop(worker, assignment).run(threading.Event())


def fit_here(trainer, until=None):
    """A single-process run inside the test's own process."""
    _run_all(launch.Worker(0, 1, 0, "cpu", trainer.out), [_assignment(trainer, until)])
    return wb.Run(trainer.out)


def _run_forked(rank, ranks, folder, assignments):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=ranks)
    _run_all(launch.Worker(rank, ranks, rank, "cpu", folder), assignments)
    torch.distributed.barrier()


def _fork_ranks(worker, ranks, assignments):
    """Importing torch takes longer than a tiny run, so one fresh process does it for all ranks."""
    for name in ("_dynamo", "distributed.checkpoint", "distributed.fsdp", "distributed.pipelining"):
        importlib.import_module(f"torch.{name}")
    gc.freeze()
    torch.multiprocessing.start_processes(_run_forked, (ranks, worker.folder, assignments), ranks, start_method="fork")


def fit_together(trainers, until=None):
    """Runs on equally many ranks, one after another in one set of processes. ``until`` maps names to pauses."""
    first = next(iter(trainers.values()))
    assignments = [_assignment(trainer, (until or {}).get(name)) for name, trainer in trainers.items()]
    ranks = first.layout.ranks
    if first.device == "cpu" and ranks > 1:
        launch.run(_fork_ranks, ranks, assignments)
    else:
        launch.run(_run_all, assignments, ranks=ranks, distributed=ranks > 1, device=first.device)
    return {name: wb.Run(trainer.out) for name, trainer in trainers.items()}


def assert_same_curves(run, expected, tolerance=1e-4, columns=("step", "lr", "loss", "grad_norm", "val_loss")):
    assert len(run.metrics) > 0
    for column in columns:
        np.testing.assert_allclose(
            run.metrics[column], expected.metrics[column], rtol=0, atol=tolerance, err_msg=column
        )


def descendants(pid=None):
    return [process for process in psutil.Process(pid).children(recursive=True) if is_alive(process)]


def wait_until_gone(processes):
    assert processes
    wait_for(lambda: not any(map(is_alive, processes)), 30)
