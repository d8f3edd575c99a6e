"""What a short retrofit gains over random neighbors, beside the same neighbors in its base's prompt.

    python benchmarks/retrofit.py [--out FOLDER] [--seeds 0 1 2] [CASE ...]

distilgpt2, smollm2   train the gates on docstrings, and score held-out docstrings and the source of sympy.physics
neighbors             scores distilgpt2 with 1, 2, 4 and 8 neighbors, after training with 2

The settings were chosen on docstrings. On one thread, smollm2 takes about an hour, and the others 20 minutes each.
With --out, finished training is kept for the next call.
"""

import argparse
import importlib.util
import tempfile
import time
from pathlib import Path

import workbench as wb
from workbench import notebook

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
TEXTS = {"docstrings": "docstrings", "code": f"{Path(importlib.util.find_spec('sympy').origin).parent}/physics/**/*.py"}
STEPS, CHUNKS = 100, 200


def neighbors(out, model, text, chunk_length=64, seq_length=256):
    home = out / f"{model.split('/')[1]}-{text}"
    corpus = notebook.corpus(
        TEXTS[text], home / "corpus", model, workers=1, **{"format": "text"} if text == "code" else {}
    )
    folder = home / ("neighbors" if chunk_length == 64 else f"neighbors-{chunk_length}")
    return wb.build_retro(corpus, folder, chunk_length, seq_length, index="bm25", num_neighbors=8, workers=1)


def trained(model, retro, seed, count):
    config = wb.TrainConfig(train_steps=STEPS, global_batch_size=512 // retro.seq_length, seed=seed, val_every=0)
    start = wb.retrofit(model, num_neighbors=count)
    return wb.Trainer(start, retro, f"{retro.path}-run-{seed}", config, valid_fraction=0).fit()


def gain(row):
    return f"{row.gain:.3f} ({row.gain_low:.3f} to {row.gain_high:.3f})"


def report(label, evaluation):
    table = evaluation.summary(against="random")
    groups = evaluation.by_next_overlap(against="random").xs("on", level="condition")
    print(
        f"{label}: gain {gain(table.loc['on'])} on {table.chunks['on']} chunks;",
        f"losses {table.loss.round(3).to_dict()};",
        f"by next_overlap {groups.gain.round(3).to_dict()}, chunks {groups.chunks.tolist()}",
        flush=True,
    )


def against_the_prompt(out, model, seeds):
    folders = {text: neighbors(out, model, text) for text in TEXTS}
    for seed in seeds:
        run = trained(model, folders["docstrings"], seed, 1)
        print(f"{model}, seed {seed}: {run.metrics.seconds_per_step.mean():.1f} s a step")
        for text, retro in folders.items():
            report(f"{model}, {text}, seed {seed}", retro.evaluate(run, limit=CHUNKS))
            if seed == 0:
                report(f"{model}, {text}, prompt", retro.evaluate(model, num_neighbors=1, limit=CHUNKS))


def by_number_of_neighbors(out):
    """Eight neighbors fit distilgpt2's prompt only with chunks of 32 tokens."""
    model = MODELS["distilgpt2"]
    retro = neighbors(out, model, "docstrings", 32, 512)
    readers = {"retrofit": trained(model, retro, 0, 2), "prompt": model}
    retro.evaluate(model, limit=1)  # The first call also looks for seen text.
    for length, count in ((512, 1), (512, 2), (512, 4), (512, 8), (1024, 8)):
        samples = wb.RetroInspector(retro.path, seq_length=length)
        for name, reader in readers.items():
            began = time.process_time()
            row = samples.evaluate(reader, num_neighbors=count, limit=60).summary(against="random").loc["on"]
            found = (
                f"gain {gain(row)}, loss {row.loss:.3f}, {time.process_time() - began:.0f} s for {row.chunks} chunks"
            )
            print(f"{length} tokens, {count} neighbors, {name}: {found}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("cases", nargs="*", default=[*MODELS, "neighbors"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.out or Path(scratch)).absolute()
        for case in options.cases:
            by_number_of_neighbors(folder) if case == "neighbors" else against_the_prompt(
                folder, MODELS[case], options.seeds
            )
