"""The time of ``import workbench`` in a new interpreter, beside an empty one and beside torch."""

import subprocess
import sys
from functools import partial

from _measure import interleaved

PROGRAMS = ("pass", "import workbench", "from workbench import RetroInspector", "import torch")

if __name__ == "__main__":
    times = interleaved(
        {code: partial(subprocess.run, [sys.executable, "-c", code], check=True) for code in PROGRAMS}, 7
    )
    for code, time in times.items():
        print(f"{code}: {time:.3f} s with the interpreter's start, {time / times['import torch']:.1%} of torch's")
