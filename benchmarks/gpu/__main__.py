"""Training, embedding and exact search on one accelerator, each beside a plain PyTorch loop or its library.

    make gpu-bench [OPTIONS="--tiny --device cpu CASE ..."]

It downloads nothing: the weights are random, and the text is generated. Both sides of a case use the same precision.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", WORKBENCH_PROGRESS="0")

import retrieval
import torch
import training

from workbench.launch import devices

CASES = dict.fromkeys(training.MODELS, training.measure) | {"embedding": retrieval.embed, "search": retrieval.search}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--device", default="auto")
parser.add_argument("--tiny", action="store_true", help="small sizes and no compilation, to check that it runs")
parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
options = parser.parse_args()
device, began = devices.resolve_device(options.device), time.monotonic()
if unknown := set(options.cases) - set(CASES):
    parser.error(f"{unknown.pop()} is not a case; choose from {', '.join(CASES)}.")
if device == "cpu" and not options.tiny:
    parser.error("There is no accelerator; pass --tiny to check the benchmark on the CPU.")

print(f"{devices.device_name(device)}, torch {torch.__version__}")
print("| Case | Per second | Baseline | Its rate | Ratio | Utilization | Data wait |\n|---|---|---|---|---|---|---|")
for case in options.cases:
    with tempfile.TemporaryDirectory() as scratch:
        found = CASES[case](case, device, options.tiny, Path(scratch))
    shares = [f"{found[name]:.1%}" if found.get(name) is not None else "" for name in ("utilization", "wait")]
    ours, theirs = found["ours"], found["theirs"]
    rates = f"{ours:,.0f} {found['unit']}", found["baseline"], f"{theirs:,.0f}", f"{ours / theirs:.2f}"
    print("| " + " | ".join([case, *rates, *shares]) + " |", flush=True)
print(f"It took {time.monotonic() - began:.0f} s.")
