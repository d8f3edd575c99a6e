"""Every method for distilgpt2 on one small corpus, with intervals, controls and cost in CPU seconds.

    python benchmarks/methods.py [--out FOLDER] [--wikitext TEST_RAW_TXT] [CASE ...]

prose        WikiText-2's raw test articles
docstrings   the docstrings of pandas

The documents are split at random. The database takes 80,000 tokens of them, weights and temperatures are tuned on the
first 128 tokens of 12 others, and the first 128 tokens of 20 more are scored. Each case takes about 12 minutes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch
from _measure import CORPORA

import workbench as wb
from workbench.notebook.docstrings import gather_docstrings

MODEL, WINDOW = "distilbert/distilgpt2", 512
DATABASE_TOKENS, TUNED, SCORED, LENGTH = 80_000, 12, 20, 128


def timed(work):
    """The result, and the CPU seconds of this process and of its finished workers."""
    before = sum(psutil.Process().cpu_times()[:4])
    return work(), sum(psutil.Process().cpu_times()[:4]) - before


def retrofit(retro, out):
    config = wb.TrainConfig(train_steps=30, global_batch_size=4, val_every=0)
    return wb.Trainer(wb.retrofit(MODEL, num_neighbors=1), retro, out, config).fit()


def compare(source, out):
    corpus, model = wb.Corpus.build(source, out / "corpus", MODEL, 1), wb.load_model(MODEL)
    order = np.random.default_rng(0).permutation(len(corpus))
    held = order[corpus.lengths[order] > LENGTH][: TUNED + SCORED]
    rest = order[~np.isin(order, held)]
    train = corpus.select(np.sort(rest[corpus.lengths[rest].cumsum() <= DATABASE_TOKENS]))
    texts = [corpus.tokenizer.decode(corpus[number][:LENGTH]) for number in held]
    valid, test = texts[:TUNED], texts[TUNED:]
    print(f"{train}, of {corpus}", flush=True)

    options = {"index": "bm25", "num_neighbors": 2, "valid": corpus.select(held), "workers": 1}
    retro, searching = timed(lambda: wb.build_retro(train, out / "retro", 64, 128, **options))
    store, storing = timed(lambda: wb.Datastore.build(model, train, out / "datastore", WINDOW, WINDOW))
    suffixes, sorting = timed(lambda: wb.SuffixIndex.build(train, out / "suffixes", 1))
    run, training = timed(lambda: retrofit(retro, out / "retrofit"))
    methods = {
        "in context": (wb.InContext(retro), searching),
        "in context, stride 32": (wb.InContext(retro, 32), searching),
        "the same, best of 4": (wb.InContext(retro, 32, rerank=4), searching),
        "the same, ensemble of 3": (wb.InContext(retro, 32, num_neighbors=3, ensemble=True), searching),
        "kNN-LM": (wb.KNNLM(store), storing),
        "∞-gram": (wb.InfiniGram(suffixes), sorting),
        "cross-attention": (wb.CrossAttention(retro), searching + training),
    }
    # The methods are timed one by one, and all must score the same documents. So seen text is taken out first.
    probe = wb.perplexity(model, test, {"probe": methods["∞-gram"][0]}, WINDOW)
    test = [test[number] for number in probe.documents.document]
    alone, spent = timed(lambda: wb.perplexity(model, test, window=WINDOW))
    rows = [alone.summary().assign(scoring=spent, building=0, tuning=0)]
    for name, (method, building) in methods.items():
        method, tuning = timed(lambda: method.tune(model, valid, WINDOW)) if method.grid else (method, 0)  # noqa: B023
        reader = wb.load_model(run) if name == "cross-attention" else model
        scores, spent = timed(lambda: wb.perplexity(reader, test, {name: method}, WINDOW))  # noqa: B023
        scores.save(out / f"scores-{len(rows)}", overwrite=True)
        control = scores.controls[name].mean()
        rows.append(
            scores.summary().loc[[name]].assign(random=control, scoring=spent, building=building, tuning=tuning)
        )
        print(f"{time.strftime('%X')} {name}: {method}, {scores}", flush=True)
    columns = [
        "documents",
        "tokens",
        "overlap",
        "loss",
        "random",
        "word_perplexity",
        "bits_per_byte",
        "against",
        "gain",
    ]
    return wb.compact(pd.concat(rows)[[*columns, "gain_low", "gain_high", "building", "tuning", "scoring"]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--wikitext", type=Path, default=CORPORA / "wikitext-2" / "test.raw.txt")
    parser.add_argument("cases", nargs="*", default=["prose", "docstrings"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            folder = (options.out or Path(scratch)).absolute() / case
            source = options.wikitext if case == "prose" else gather_docstrings(folder / "text", ["pandas"])
            print(
                f"\n{case}:",
                compare(source, folder).to_string() if source.exists() else f"{source} is missing",
                sep="\n",
            )
