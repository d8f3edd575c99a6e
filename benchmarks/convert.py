"""Time and memory of converting a checkpoint of over 2 GB, beside copying its files.

    python benchmarks/convert.py [--repeats 3] [CASE ...]

Each conversion runs in a fresh interpreter, whose anonymous memory (Linux's RssAnon) is sampled from outside. A
conversion flushes its files to disk before it publishes them, so the copy is timed twice: flushed likewise, and left in
the page cache.

The source is in the page cache for both sides. Each also starts just after a scratch copy was written and deleted: a
virtual machine may hand free pages back to its host, and the first write to those costs up to ten times as much.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workbench.checkpoints import CheckpointInfo, convert, save_sharded
from workbench.models import ModelConfig, tensor_specs

GPT = ModelConfig(layers=16, hidden=1536, heads=16, vocab_size=50257, max_positions=1024)
# Llama 3.2 1B's sizes, in bfloat16.
LLAMA = ModelConfig(layers=16, hidden=2048, heads=32, kv_heads=8, ffn_hidden=8192, vocab_size=128256).replace(
    positions="rotary", norm_type="rms", activation="swiglu", bias=False, max_positions=8192
)
TARGETS = [("megatron-core", 4, 2), ("megatron", 4, 2), ("workbench", 4, 2), ("huggingface", 1, 1)]
# The model, its type, the format and layout of the source, and the targets.
CASES = {
    "gpt": (GPT, "float32", ("megatron", 2, 4), TARGETS),
    "llama": (LLAMA, "bfloat16", ("huggingface", 1, 1), TARGETS[:3]),
    "llama-back": (LLAMA, "bfloat16", ("megatron-core", 2, 4), TARGETS[3:]),
}

CHILD = """
import json, sys, time
from workbench.checkpoints import convert
input('ready\\n')
start, cpu = time.perf_counter(), time.process_time()
convert(*json.loads(sys.argv[1]))
print(time.perf_counter() - start, time.process_time() - cpu)
"""


def make_source(folder: Path, config: ModelConfig, dtype: str, stored_as: tuple) -> Path:
    import torch

    noise = torch.randn(config.vocab_rows * config.hidden, dtype=getattr(torch, dtype))
    tensors = {name: noise[: math.prod(spec.shape)].view(spec.shape) + 1 for name, spec in tensor_specs(config).items()}
    save_sharded(folder / "start", tensors, CheckpointInfo(config, step=1))
    source = convert(folder / "start", folder / "source", *stored_as).path
    shutil.rmtree(folder / "start")
    return source


def anonymous_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon")), 0)


def warm_up(source: Path, out: Path) -> None:
    shutil.copytree(source, out)
    shutil.rmtree(out)


def time_conversion(source: Path, out: Path, target: tuple) -> dict:
    command = [sys.executable, "-c", CHILD, json.dumps([str(source), str(out), *target])]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, bufsize=0) as child:
        child.stdout.readline()
        interpreter = peak = anonymous_bytes(child.pid)
        warm_up(source, out)
        child.stdin.write(b"\n")
        while child.poll() is None:
            peak = max(peak, anonymous_bytes(child.pid))
            time.sleep(0.005)
        seconds, cpu = map(float, child.stdout.read().split())
    shard = max(file.stat().st_size for file in out.rglob("*"))
    shutil.rmtree(out)
    return {"seconds": seconds, "cpu": cpu, "interpreter": interpreter, "above": peak - interpreter, "shard": shard}


def time_copy(source: Path, out: Path) -> dict:
    warm_up(source, out)
    start, cpu = time.perf_counter(), time.process_time()
    shutil.copytree(source, out)
    cached = time.perf_counter() - start
    for file in filter(Path.is_file, out.rglob("*")):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
    flushed, cpu = time.perf_counter() - start, time.process_time() - cpu
    shutil.rmtree(out)
    return {"cached": cached, "flushed": flushed, "copy_cpu": cpu}


def measure(config: ModelConfig, dtype: str, stored_as: tuple, targets: list, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        source, out = make_source(Path(temporary), config, dtype, stored_as), Path(temporary) / "out"
        size = sum(file.stat().st_size for file in source.rglob("*"))
        print(f"Source: {stored_as}, {size / 1e9:.2f} GB of {dtype}")
        runs = {target: [] for target in targets}
        for _ in range(repeats):
            for target in targets:
                runs[target].append(row := time_copy(source, out) | time_conversion(source, out, target))
                print(f"  {target[0]}: {row['seconds']:.1f} s, copy {row['flushed']:.1f} s", flush=True)
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    for (format, tp, pp), rows in runs.items():
        median = {name: statistics.median(row[name] for row in rows) for name in rows[0]}
        above = max(row["above"] for row in rows)
        print(
            f"{format}, tp={tp}, pp={pp}: {median['seconds']:.1f} s ({median['cpu']:.1f} s of CPU), "
            f"{median['seconds'] / median['flushed']:.2f} x a flushed copy ({median['flushed']:.1f} s, "
            f"{median['copy_cpu']:.1f} s of CPU), "
            f"{median['seconds'] / median['cached']:.2f} x an unflushed one ({median['cached']:.1f} s); "
            f"peak {above / 1e6:.0f} MB above the interpreter's {median['interpreter'] / 1e6:.0f} MB, "
            f"{above / median['shard']:.2f} x one target shard ({median['shard'] / 1e6:.0f} MB)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    options = parser.parse_args()
    for case in options.cases:
        measure(*CASES[case], options.repeats)
