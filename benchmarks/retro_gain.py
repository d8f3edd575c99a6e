"""What retrieval gains on held-out docstrings, in nats per token, split by the longest run shared with a neighbor.

    python benchmarks/retro_gain.py [--out FOLDER] [CASE ...]

trained    runs the train_retro notebook, and compares its Retro with its separately trained baseline
context    shows distilgpt2 the neighbors in its context

Each takes up to a quarter of an hour on a CPU. With --out, finished work is kept for the next call.
"""

import argparse
import tempfile
from pathlib import Path

import workbench as wb
from workbench import notebook
from workbench.cli.running import run_notebook

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "train_retro.ipynb"
MODEL, CHUNKS = "distilbert/distilgpt2", 900


def trained(out):
    run_notebook(NOTEBOOK, out / "train_retro.ipynb", {"source": "docstrings", "out": str(out / "trained")})
    retro = wb.RetroInspector(out / "trained" / "retro-auto")
    return retro.evaluate(out / "trained" / "retro", baseline=out / "trained" / "gpt")


def neighbors(out):
    corpus = notebook.corpus("docstrings", out / "corpus", MODEL)
    return wb.build_retro(corpus, out / "neighbors", 64, 256, index="bm25", num_neighbors=4)


def context(out):
    return neighbors(out).evaluate(MODEL, limit=CHUNKS, num_neighbors=3)


CASES = {"trained": trained, "context": context}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            evaluation = CASES[case]((options.out or Path(scratch)).absolute())
            columns = ["documents", "chunks", "loss", "against", "gain", "gain_low", "gain_high"]
            splits = evaluation.summary, evaluation.by_next_overlap, evaluation.by_same_document
            tables = [split() for split in splits]
            print(
                f"\n{case}: {evaluation}",
                *(table[columns].round(3).to_string() for table in tables),
                sep="\n",
                flush=True,
            )
