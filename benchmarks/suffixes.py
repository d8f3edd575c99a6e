"""The suffix index at 10 and 100 million tokens, beside tokengrams. Every build has one thread and a fresh process.

The text is generated: documents of phrases, which are drawn by Zipf's law, as are their words from GPT-2's vocabulary.
The traced text is half passages of the corpus and half new phrases.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = "1"

import numpy as np
import psutil
from _measure import peak_memory, seconds

import workbench as wb
from workbench.corpus.indexed import write_index

TOKENIZER, PHRASES = "openai-community/gpt2", 2_000_000
OURS = "import workbench as wb; wb.SuffixIndex.build(wb.Corpus.open('{0}', '{1}'), '{0}-index', workers=1)"
THEIRS = "import tokengrams; tokengrams.MemmapIndex.build('{0}.bin', '{0}.table')"


def zipf(rng: np.random.Generator, values: int, size) -> np.ndarray:
    return (values ** rng.random(size)).astype(np.int64) - 1


class Writer:
    def __init__(self, tokenizer: wb.Tokenizer) -> None:
        self.rng, self.end = np.random.default_rng(0), tokenizer.eod_id
        words = sorted(n for word, n in tokenizer.backend.get_vocab().items() if re.fullmatch("Ġ[A-Za-z]{2,}", word))
        self.phrases = np.array(words, "<u2")[zipf(self.rng, len(words), (PHRASES, 6))]
        self.lengths = self.rng.integers(1, 7, PHRASES)

    def tokens(self, count: int) -> np.ndarray:
        drawn = zipf(self.rng, PHRASES, count)
        return self.phrases[drawn][np.arange(6) < self.lengths[drawn, None]][:count]

    def corpus(self, prefix: Path, millions: int) -> None:
        with open(f"{prefix}.bin", "wb") as file:
            for _ in range(millions):
                tokens = self.tokens(10**6)
                tokens[999::1000] = self.end
                tokens.tofile(file)
        lengths = np.full(1000 * millions, 1000)
        write_index(Path(f"{prefix}.idx"), np.dtype("<u2"), lambda: [lengths], [np.ones_like(lengths)])


def built(code: str) -> np.ndarray:
    """The seconds, CPU seconds and peak anonymous MB of a process that runs this code."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", code])
    with peak_memory(psutil.Process(process.pid)) as peak:
        assert process.wait() == 0
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter() - start, sum(after[:2]) - sum(before[:2]), peak[0]])


def latency(name: str, work, queries: list) -> float:
    start = time.process_time()
    times = np.array([seconds(partial(work, query)) for query in queries]) * 1000
    cpu = (time.process_time() - start) * 1000 / len(queries)
    print(f"{name}: median {np.median(times):.3f} ms, 95th percentile {np.percentile(times, 95):.3f}, CPU {cpu:.3f}")
    return float(np.median(times))


def ask(prefix: Path, writer: Writer) -> None:
    import tokengrams

    index, theirs = wb.SuffixIndex.open(f"{prefix}-index"), tokengrams.MemmapIndex(f"{prefix}.bin", f"{prefix}.table")
    corpus, rng, decode = wb.Corpus.open(prefix), writer.rng, index.tokenizer.decode

    def passage(size: int) -> list[int]:
        return corpus[int(rng.integers(len(corpus)))][rng.integers(900) :][:size].tolist()

    grams = [passage(size) for size in (1, 2, 4, 8, 16) for _ in range(200)]
    print(f"The first count of a text, which reads the vocabulary: {seconds(lambda: index.count('first')):.2f} s")
    rival = latency("tokengrams, count of ids", theirs.count, grams)
    print(f"That is {latency('Count of ids', index.count, grams) / rival:.1f} times tokengrams' time")
    assert list(map(index.count, grams)) == list(map(theirs.count, grams))
    latency("Count of a text", index.count, [decode(passage(size)) for size in (1, 2, 4, 8, 16) for _ in range(200)])
    latency(f"Find of a word with {index.count('the'):,} hits", index.find, ["the"] * 20)
    latency("Next tokens after 4 ids", index.next_tokens, [passage(4) for _ in range(100)])
    texts = [decode([t for _ in range(10) for t in (*passage(25), *writer.tokens(25))]) for _ in range(10)]
    latency("Trace of 500 tokens", index.trace, texts)
    items = [decode(writer.tokens(100)) for _ in range(1000)]
    latency("Contamination of 1,000 texts of 100 tokens", index.contamination, [items])


def main(folder: Path, millions: int) -> None:
    tokenizer = wb.Tokenizer.load(TOKENIZER)
    tokenizer.save(folder / "tokenizer")
    writer, ours = Writer(tokenizer), {}
    for size in (millions // 10, millions):
        writer.corpus(prefix := folder / f"text{size}", size)
        ours[size], theirs = built(OURS.format(prefix, folder / "tokenizer")), built(THEIRS.format(prefix))
        for name, (wall, cpu, memory) in (("SuffixIndex", ours[size]), ("tokengrams", theirs)):
            print(f"{size} million tokens, {name}: {wall:.1f} s, CPU {cpu:.1f} s, {memory:.0f} MB")
        print("tokengrams takes {:.2f} times as long, and {:.2f} times the CPU".format(*theirs / ours[size]))
    growth = ours[millions] / ours[millions // 10]
    print("Ten times the text: {:.1f} times as long, {:.1f} times the CPU, {:.2f} times the memory".format(*growth))
    ask(prefix, writer)
    np.zeros(len(wb.Corpus.open(folder / f"text{millions // 10}").tokens), "<u2").tofile(folder / "same.bin")
    (folder / "same.idx").hardlink_to(folder / f"text{millions // 10}.idx")
    same = built(OURS.format(folder / "same", folder / "tokenizer")) / ours[millions // 10]
    print("One repeated token: {:.2f} times as long as text, and {:.2f} times the CPU".format(*same))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100, help="tokens in the large corpus")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().millions)
