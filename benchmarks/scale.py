"""Text to neighbors at two sizes, ten times apart: time by stage, peak anonymous memory, and recall.

    python benchmarks/scale.py [--chunks 5000000] [--out FOLDER] [--largest]

The text is generated. Each document has one of 2,000 topics, some more popular than others, and draws half of its
words from its topic's 200 and half from all, both by Zipf's law. A word is one GPT-2 token. The small size runs before
and after the large one, each in a process of its own. The large one needs about 9 GB of disk.
--largest runs the large size alone, with the kind of index that "auto" takes above 20 million chunks.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from _measure import peak_memory, recall_at_10, seconds

import workbench as wb
from workbench.retrieval.indexes.approximate import choose_factory

TOKENIZER, EMBEDDER, CHUNK = "openai-community/gpt2", "tfidf-64", 64
RECALL = 0.93  # The default above a million chunks. The small size is held to the same.
TOPICS, TOPIC_WORDS, CHUNKS_A_DOCUMENT, DOCUMENTS_A_FILE = 2000, 200, 10, 10_000


def zipf(random: np.random.Generator, size: int, count: int) -> np.ndarray:
    return ((size + 1) ** random.random(count)).astype(np.int64) - 1


def write_text(folder: Path, chunks: int) -> None:
    folder.mkdir(parents=True)
    tokenizer, random = wb.Tokenizer.load(TOKENIZER), np.random.default_rng(0)
    pieces = (tokenizer.decode([token]) for token in range(tokenizer.vocab_size))
    words = pa.array([piece for piece in pieces if piece[0] == " " and piece[1:].isalpha() and piece.islower()])
    topics = random.integers(100, len(words), (TOPICS, TOPIC_WORDS))
    popularity = 1 / (np.arange(TOPICS) + 50)
    documents = chunks // CHUNKS_A_DOCUMENT
    for start in range(0, documents, DOCUMENTS_A_FILE):
        count = min(DOCUMENTS_A_FILE, documents - start)
        counts = CHUNKS_A_DOCUMENT + np.resize([-8, 8, -4, 4], count)
        lengths = counts * CHUNK - 1  # With its end token, a document fills its chunks.
        topic = np.repeat(random.choice(TOPICS, count, p=popularity / popularity.sum()), lengths)
        own, any_word = topics[topic, zipf(random, TOPIC_WORDS, len(topic))], zipf(random, len(words), len(topic))
        ids = np.where(random.random(len(topic)) < 0.5, own, any_word)
        lines = pc.binary_join(pa.ListArray.from_arrays(np.cumsum([0, *lengths]), words.take(ids)), "").to_pylist()
        text = "".join(json.dumps({"text": line}) + "\n" for line in lines)
        (folder / f"{start:09d}.jsonl").write_text(text, encoding="utf-8")


def build(text: Path, out: Path, index: str) -> None:
    times = {"tokenize": seconds(lambda: wb.Corpus.build(text, out / "corpus", TOKENIZER))}
    corpus = wb.Corpus.open(out / "corpus")
    for stage in ("chunk", "embed", "index", "query"):
        options = {"embedder": EMBEDDER, "index": index, "recall": RECALL, "stages": stage}
        times[stage] = seconds(partial(wb.build_retro, corpus, out / "retro", CHUNK, **options))
    (out / "seconds.json").write_text(json.dumps(times))


def measure(text: Path, out: Path, index: str = "auto") -> float:
    with peak_memory() as peak:
        subprocess.run([sys.executable, __file__, "--build", text, "--out", out, "--index", index], check=True)
    times, retro = json.loads((out / "seconds.json").read_text()), wb.RetroInspector(out / "retro")
    disk = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    stored = np.load(retro.database.project.folder("query", "train") / "ids.npy", mmap_mode="r")
    rows = np.random.default_rng(1).choice(len(stored), 500, replace=False)  # Not those that tuned the index.
    print(
        f"{sum(retro.database.splits[split].table.lengths.size for split in ('train', 'valid')):,} chunks, "
        f"{retro.summary().value['index']}: {sum(times.values()):.0f} s "
        f"({', '.join(f'{stage} {time:.1f}' for stage, time in times.items())}); {peak[0] / 1e3:.2f} GB of memory, "
        f"{disk / 1e9:.2f} GB on disk; recall@10 {recall_at_10(retro, rows, stored[rows]):.3f}",
        flush=True,
    )
    shutil.rmtree(out)
    return sum(times.values())


def main(chunks: int, folder: Path, largest: bool) -> None:
    write_text(folder / "large", chunks)
    if largest:
        measure(folder / "large", folder / "out", choose_factory(chunks, 64, memory=0))
        return
    write_text(folder / "small", chunks // 10)
    before, large, after = (measure(folder / size, folder / "out") for size in ("small", "large", "small"))
    print(f"Ten times the chunks take {large / statistics.mean([before, after]):.1f} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chunks", type=int, default=5_000_000)
    parser.add_argument("--out", type=Path, help="where the scratch folder goes")
    parser.add_argument("--largest", action="store_true")
    parser.add_argument("--build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--index", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.build:
        build(options.build, options.out, options.index)
    else:
        with tempfile.TemporaryDirectory(dir=options.out) as scratch:
            main(options.chunks, Path(scratch), options.largest)
