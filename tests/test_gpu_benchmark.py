import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_a_tiny_size_on_the_cpu():
    command = ["make", "-s", "gpu-bench", f"PYTHON={sys.executable}", "OPTIONS=--tiny --device cpu"]
    said = subprocess.check_output(command, cwd=ROOT, text=True)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in said.splitlines() if line.startswith("| ")][1:]
    assert [row[0] for row in rows] == ["gpt2-124m", "roberta-base", "llama", "retro", "embedding", "search"]
    assert all(float(row[3].replace(",", "")) > 0 for row in rows) and all(row[6].endswith("%") for row in rows[:4])
