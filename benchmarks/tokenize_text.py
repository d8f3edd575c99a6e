"""Text to a token memmap with the GPT-2 tokenizer, beside encoding line by line with transformers."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import transformers
from _measure import interleaved, peak_memory

import workbench as wb

GPT2 = "openai-community/gpt2"
MEGABYTES = 40


def write_text(path: Path, megabytes: int) -> Path:
    """Real text, in lines of about 1,000 characters: the source of installed packages, none of it repeated."""
    with path.open("w", encoding="utf-8") as out:
        for file in sorted(Path(np.__file__).parents[1].rglob("*.py")):
            words = file.read_text(encoding="utf-8", errors="ignore").split()
            out.writelines(" ".join(words[at : at + 100]) + "\n" for at in range(0, len(words), 100))
            if out.tell() > megabytes * 1e6:
                return path
    content = path.read_bytes()  # Too few packages are installed, so the text repeats.
    path.write_bytes(content * round(megabytes * 1e6 / len(content) + 0.4))
    return path


def line_by_line(source: Path, out: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, model_max_length=10**9)
    with source.open(encoding="utf-8") as lines, out.open("wb") as file:
        for line in lines:
            file.write(np.array([*tokenizer.encode(line[:-1]), tokenizer.eos_token_id], np.uint16).tobytes())


def main(folder: Path) -> None:
    source = write_text(folder / "text.txt", MEGABYTES)
    works = {
        "transformers, line by line": lambda: line_by_line(source, folder / "baseline.bin"),
        "workbench, 1 worker": lambda: wb.Corpus.build(source, tempfile.mkdtemp(dir=folder), GPT2, 1, documents="line"),
        "workbench, 2 workers": lambda: wb.Corpus.build(
            source, tempfile.mkdtemp(dir=folder), GPT2, 2, documents="line"
        ),
    }
    times = interleaved(works, repeats=2)
    assert next(folder.glob("*/corpus.bin")).read_bytes() == (folder / "baseline.bin").read_bytes()
    for name, taken in times.items():
        print(f"{name}: {source.stat().st_size / 1e6 / taken:.1f} MB/s, {times[next(iter(works))] / taken:.1f}x")

    peaks = {}
    for megabytes in (20, 200):
        source = write_text(folder / f"{megabytes}.txt", megabytes)
        code = f"import sys, workbench as wb; wb.Corpus.build(*sys.argv[1:], {GPT2!r}, 2, documents='line')"
        with subprocess.Popen([sys.executable, "-c", code, source, folder / str(megabytes)]) as build:
            with peak_memory(psutil.Process(build.pid)) as peak:
                assert build.wait() == 0
            peaks[megabytes] = peak[0]
        print(f"{source.stat().st_size / 1e6:.0f} MB of text: peak {peak[0]:.0f} MB, {peak[0] / peaks[20]:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
