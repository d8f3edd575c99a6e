"""A Retro training step beside the retro-pytorch package's, the wait for batches, and a what-if update in the browser.

The package is no dependency of ours. ``make bench`` installs it for this script alone, without its dependencies, in
.venv/rivals. To run single cases afterwards:

    PYTHONPATH=.venv/rivals python benchmarks/retro_speed.py [CASE ...]

Both models live in one worker and take turns on the same batches, on one thread, timed by the processor time that each
uses. Our step includes reading its batch. Theirs is forward, backward, clipping and the package's own optimiser.
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
import types
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

import workbench as wb
from workbench import notebook
from workbench.notebook.small_retro import small_run
from workbench.train import RetroLM

# The package always has 8 heads, of at least 32. Each case: model, (chunk, sequence, batch), timed steps.
CASES = {
    "tiny": ({"layers": 2, "hidden": 64, "head_size": 32, "encoder_layers": 1, "num_neighbors": 1}, (32, 128, 8), 15),
    "small": ({"layers": 6, "hidden": 256, "head_size": 32}, (64, 512, 2), 6),
    "long": ({"layers": 6, "hidden": 256, "head_size": 32}, (64, 2048, 1), 3),
    "wide": ({"layers": 12, "hidden": 512, "head_size": 64}, (64, 512, 1), 3),
}
VOCABULARY = 8192


def their_modules():
    """The model and the optimiser, without the package's ``__init__``, which needs its retrieval dependencies."""
    package, retrieval = types.ModuleType("retro_pytorch"), types.ModuleType("retro_pytorch.retrieval")
    package.__path__ = list(importlib.util.find_spec("retro_pytorch").submodule_search_locations)
    retrieval.BERT_VOCAB_SIZE = VOCABULARY
    sys.modules.update({module.__name__: module for module in (package, retrieval)})
    return (importlib.import_module(f"retro_pytorch.{name}") for name in ("retro_pytorch", "optimizer"))


def racing(report):
    class Racing(RetroLM):
        def build_theirs(self):
            model, optimizer = their_modules()
            ours = self.model
            self.theirs = model.RETRO(
                num_tokens=ours.vocab_size,
                max_seq_len=self.seq_length,
                chunk_size=ours.chunk_length,
                enc_dim=ours.hidden,
                enc_depth=ours.encoder_layers,
                enc_cross_attn_layers=(1,),
                dec_dim=ours.hidden,
                dec_depth=ours.layers,
                dec_cross_attn_layers=ours.cross_layers,
                dim_head=ours.head_width,
                pad_id=self.tokenizer.eod_id,
            )
            self.optimizer = optimizer.get_optimizer(self.theirs.parameters(), self.config.lr)
            self.seconds, self.began = {"ours": [], "theirs": []}, time.process_time()

        def lap(self, name):
            self.seconds[name].append(time.process_time() - self.began)
            self.began = time.process_time()

        def train_step(self, engine, batches):
            if engine.step == 1:
                self.build_theirs()
            self.lap("ours")
            (batch,) = batches
            text = torch.cat([batch["input_ids"], batch["labels"][:, -1:].clamp(min=0)], 1)
            self.theirs(text, batch["neighbor_tokens"], return_loss=True).backward()
            torch.nn.utils.clip_grad_norm_(self.theirs.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.lap("theirs")
            if engine.step == self.config.train_steps:
                report.write_text(json.dumps({name: laps[2:] for name, laps in self.seconds.items()}))
            return super().train_step(engine, batches)

    return Racing


def neighbors(folder, chunk_length, seq_length):
    corpus = notebook.corpus("sample", folder / "corpus", workers=1)
    return wb.build_retro(corpus, folder / f"retro-{chunk_length}-{seq_length}", chunk_length, seq_length, workers=1)


def race(name, folder):
    sizes, (chunk_length, seq_length, batch), steps = CASES[name]
    model = wb.ModelConfig(kind="retro", heads=8, vocab_size=VOCABULARY, **sizes)
    config = wb.TrainConfig(train_steps=steps + 2, global_batch_size=batch, log_every=100, save_checkpoints=False)
    retro, report = neighbors(folder, chunk_length, seq_length), folder / "seconds.json"
    run = wb.Trainer(
        model, retro, folder / name, config, valid_fraction=0, objective=racing(report), device="cpu"
    ).fit()
    seconds = json.loads(report.read_text())
    ours, theirs = (statistics.median(seconds[side]) for side in ("ours", "theirs"))
    ratios = [b / a for a, b in zip(seconds["ours"], seconds["theirs"], strict=True)]
    waited = run.metrics.data_wait.iloc[-1] * (ours + theirs) / ours  # The logged step includes their turn.
    print(
        f"{name:5} {model.layers} x {model.hidden}, {batch} x {seq_length}: {ours:.3f} s against {theirs:.3f} s, "
        f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f}); data wait {waited:.2%}",
        flush=True,
    )


def notebook_model(folder):
    retro = neighbors(folder, 32, 128)
    run = small_run(retro, folder, device="cpu")
    waited = (run.metrics.data_wait * run.metrics.seconds_per_step).sum() / run.metrics.seconds_per_step.sum()
    print(f"the notebooks' model: data wait {waited:.2%} of a step")
    browser = retro.browse(model=run, num_neighbors=2, device="cpu")
    seconds = []
    for number in range(20):
        began = time.perf_counter()
        browser.edit(0, f"The light shows {number} flashes.")
        seconds.append(time.perf_counter() - began)
    print(f"a what-if update, redrawn: {statistics.median(seconds):.3f} s, at most {max(seconds):.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["notebook", *CASES])
    cases = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            if case == "notebook":
                notebook_model(Path(scratch))
            elif importlib.util.find_spec("retro_pytorch") is None:
                sys.exit(f"retro-pytorch is not installed.\n{__doc__}")
            else:
                race(case, Path(scratch))
