"""Tokens per second of ``Trainer`` beside transformers' ``Trainer``, from the same weights and on the same batches.

Both loops live in one worker process and take turns, a whole step each, so that other load on the machine hits both
alike; on one CPU thread, the default, the clock is CPU time.
transformers runs with its defaults (SDPA, fused AdamW), and gets its batches ready masked.

    python benchmarks/train_speed.py [--device cuda] [CASE ...]
"""

import argparse
import json
import os
import statistics
import tempfile
import threading
import time
import traceback
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
import transformers

import workbench as wb
from workbench import notebook
from workbench.train import CausalLM, MaskedLM
from workbench.train.batches import train_batch
from workbench.train.log import peak_flops
from workbench.train.memory import flops_per_token

ROBERTA, GPT2 = "FacebookAI/roberta-base", "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Hub model, the width of a fresh 4-layer model in its place, and (batch, length, timed steps) on a CPU and on a GPU.
CASES = {
    "roberta-base": (ROBERTA, None, (4, 128, 4), (32, 512, 30)),
    "4-layer-128": (ROBERTA, 128, (4, 128, 60), (32, 512, 30)),
    "4-layer-256": (ROBERTA, 256, (4, 128, 5), (32, 512, 30)),
    "gpt2": (GPT2, None, (2, 128, 4), (16, 1024, 30)),
    "smollm2": (SMOL, None, (2, 128, 6), (16, 1024, 30)),
}


def racing(base, weights, folder, device, warm_up):
    """An objective that lets transformers' loop take one step before each of ours."""
    clock = time.process_time if device == "cpu" and os.environ["OMP_NUM_THREADS"] == "1" else time.perf_counter

    class Racing(base):
        def train_step(self, engine, batches):
            if engine.step == 1:
                self.turns = {"ours": threading.Semaphore(0), "theirs": threading.Semaphore(0)}
                self.seconds, self.began = {"ours": [], "theirs": []}, clock()
                threading.excepthook = lambda failure: (traceback.print_exception(failure.exc_value), os._exit(1))
                threading.Thread(target=self.run_theirs, daemon=True).start()
                self.turns["ours"].acquire()
            self.hand_over("ours", "theirs")
            if engine.step == self.config.train_steps:
                timed = {name: seconds[warm_up + 1 :] for name, seconds in self.seconds.items()}
                (folder / "seconds.json").write_text(json.dumps(timed))
            return super().train_step(engine, batches)

        def hand_over(self, own, other):
            if device == "cuda":
                torch.cuda.synchronize()
            self.seconds[own].append(clock() - self.began)
            self.began = clock()
            self.turns[other].release()
            self.turns[own].acquire()

        def run_theirs(self):
            config, race, rows = self.config, self, []
            for step in range(1, config.train_steps + 2):
                batch = train_batch(self.train, config, step)
                labels = batch["labels" if base is MaskedLM else "input_ids"]  # A causal model shifts them itself.
                rows += [{"input_ids": a, "labels": b} for a, b in zip(batch["input_ids"], labels, strict=True)]

            class Turns(transformers.TrainerCallback):
                def on_step_begin(self, *_, **__):
                    race.hand_over("theirs", "ours")

            class InOrder(transformers.Trainer):
                def _get_train_sampler(self, *_):
                    return torch.utils.data.SequentialSampler(rows)

            arguments = transformers.TrainingArguments(
                folder / "theirs",
                max_steps=config.train_steps + 1,
                per_device_train_batch_size=config.global_batch_size,
                learning_rate=config.lr,
                weight_decay=config.weight_decay,
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
                use_cpu=device == "cpu",
                bf16=config.precision == "bf16",
            )
            kind = transformers.AutoModelForMaskedLM if base is MaskedLM else transformers.AutoModelForCausalLM
            model = kind.from_pretrained(weights, dtype=torch.float32)  # As ours, whatever type the file has.
            InOrder(model, arguments, train_dataset=rows, callbacks=[Turns()]).train()

    return Racing


def measure(name, device, folder):
    hub, width, *sizes = CASES[name]
    gpu, weights = device == "cuda", hub
    batch, length, steps = sizes[gpu]
    if width:
        shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "num_hidden_layers": 4}
        weights = folder / "weights"
        transformers.RobertaForMaskedLM(transformers.AutoConfig.from_pretrained(hub, **shape)).save_pretrained(weights)
    warm_up = 10 if gpu else 1
    config = wb.TrainConfig(
        train_steps=warm_up + steps + 1,
        global_batch_size=batch,
        seq_length=length,
        lr=1e-5,
        log_every=1000,
        precision="bf16" if gpu else "fp32",
        compile=gpu,
        save_checkpoints=False,
    )
    corpus = notebook.corpus("sample", folder / "corpus", hub, workers=1)
    objective = racing(CausalLM if hub in (GPT2, SMOL) else MaskedLM, weights, folder, device, warm_up)
    trainer = wb.Trainer(weights, corpus, folder / "run", config, valid_fraction=0, objective=objective, device=device)
    last = trainer.fit().metrics.iloc[-1]
    seconds = json.loads((folder / "seconds.json").read_text())
    theirs = seconds["theirs"][: len(seconds["ours"])]
    ratios = [b / a for a, b in zip(seconds["ours"], theirs, strict=True)]
    step = statistics.median(seconds["ours"])
    waited = last.data_wait * last.seconds_per_step / step  # The logged step includes the other loop's turns.
    peak = gpu and peak_flops(torch.cuda.get_device_name(), "bf16")
    print(
        f"{name:13} {batch} x {length}: {batch * length / step:7,.0f} tokens/s against "
        f"{batch * length / statistics.median(theirs):7,.0f}, {statistics.median(ratios):.2f} times "
        f"({min(ratios):.2f} to {max(ratios):.2f}); data wait {waited:.2%}"
        + (f"; utilisation {flops_per_token(trainer.objective) * batch * length / step / peak:.0%}" if peak else ""),
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            measure(case, options.device, Path(scratch))
