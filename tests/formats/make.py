"""Write a folder of every stored kind, and record what this release reads from each.

python -m tests.formats.make tests/formats/v3

Run it when a format's version goes up. The folders of earlier versions are never made again.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np

import workbench as wb
from tests.formats import uses
from tests.retro.models import tiny_model
from tests.support import index_shards_of, write_jsonl
from tests.train.support import fit_here
from workbench import store
from workbench.cli.locations import data_home
from workbench.cli.running import _stamp_and_trust

PLACES = ("Orl", "Vesna", "Tamber", "Quill", "Mörk", "Ash")
TRADES = ("salt", "wool", "glass", "rope")


def write_inputs(folder):
    records = [
        {
            "title": f"{place} {trade}",
            "text": f"{place} is a town of {17 * number + 40} roofs. Its {trade} goes by barge to "
            f"{PLACES[number * 5 % 6]}. The {trade} fair lasts {number + 2} days.",
        }
        for number, (place, trade) in enumerate(zip(PLACES * 2, TRADES * 3, strict=True))
    ]
    write_jsonl(folder / "texts.jsonl", records)
    cells = [nbformat.v4.new_code_cell(code) for code in ("n = 1", "square = n * n")]
    cells[0].metadata.tags = ["parameters"]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "square.ipynb")


def write_results(folder):
    corpus = uses.build_corpus(folder)
    for name, index in {"exact": "exact", "faiss": "IVF2,Flat", "bm25": "bm25", "lsh": "lsh"}.items():
        wb.build_retro(corpus, folder / f"retro-{name}", 32, 64, 0.2, "tfidf-4", index, num_neighbors=2)
    with index_shards_of(10):
        wb.build_retro(corpus, folder / "retro-lists", 32, 64, 0.2, "tfidf-4", "IVF2,SQ8", num_neighbors=2, workers=1)

    dated = [{"text": corpus.text(n), "year": 1900 + n, "place": PLACES[n % 6]} for n in range(len(corpus))]
    kept = wb.Corpus.build(dated, folder.parent / "kept", corpus.tokenizer, group_field="place", keep=["year"])
    first = wb.build_retro(
        kept.select(range(10)), folder.parent / "first", 32, 64, 0.2, "tfidf-4", where="neighbor.year > query.year"
    )
    first.update(folder / "retro-updated", kept.select([10, 11]), [2])

    wb.SuffixIndex.build(corpus, folder / "suffixes", 1, shard_tokens=400)

    blocks = wb.ICTBlocks(corpus, seq_length=96)
    embeddings = wb.IndexBuilder("tfidf-4", blocks, folder / "embeddings").build_and_save_index()
    model = wb.ModelConfig(kind="biencoder", tower="bag", shared_towers=True, hidden=4, projection=4)
    config = wb.TrainConfig(train_steps=1, global_batch_size=4, warmup_steps=0)
    run = fit_here(wb.Trainer(model, blocks, folder.parent / "ict", config, valid_fraction=0, device="cpu"))
    wb.IndexBuilder(run, blocks, folder / "embeddings-biencoder", dump=True, device="cpu").build_and_save_index()

    index = wb.LSHIndex.build(embeddings, folder / "lsh", buckets=4, tables=2)
    index.add(np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32))
    index.tune(k=2)
    index.export(folder / "lsh-buckets")

    run = fit_here(uses.trainer(folder), until=2)
    wb.convert(run, folder / "checkpoint", "workbench", tp=2, pp=2, optimizer=False)
    wb.convert(run, folder / "megatron", "megatron", tp=2)
    wb.convert(run, folder / "huggingface", "huggingface")

    write_readings(folder)
    uses.sweep(folder)


def write_readings(folder):
    model, corpus = folder / "huggingface", wb.Corpus.open(folder / "corpus")
    keys = wb.Datastore.build(model, corpus.select([0, 1]), folder / "datastore", index="IVF2,Flat")
    texts = [f"{place} has a fair." for place in PLACES]
    wb.perplexity(model, texts, {"kNN-LM": wb.KNNLM(keys, 4)}, out=folder / "scores")
    options = {"template": "{passages}{question}", "max_tokens": 2, "out": folder / "answers"}
    wb.answer(model, wb.Questions(["Orl?"], [["salt"]]), {"BM25": wb.Retriever(["Orl salt"])}, **options)
    retro = wb.RetroInspector(folder / "retro-exact")
    retro.evaluate(tiny_model(retro), exclude=[0], out=folder / "evaluation")


def forget_paths(folder, scratch):
    """A saved notebook says where it ran, embeddings where their model lay, and a suffix index its corpus."""
    note = folder / "suffixes" / ".corpus.json"
    note.write_text(note.read_text().replace(scratch, "."))
    for file in folder.rglob("notebook.ipynb"):
        file.write_text(file.read_text().replace(scratch, ".").replace(str(data_home()), "data"))
        _stamp_and_trust(file)  # Otherwise it would count as edited.
    for path in (*(folder / "sweep").iterdir(), folder / "embeddings-biencoder"):
        stored = store.read_manifest(path / store.MANIFEST)
        files = {
            name: {"bytes": (path / name).stat().st_size, "checksum": store.fingerprint_file(path / name)}
            for name in stored.files
        }
        replace(stored, files=files, summary=json.loads(json.dumps(stored.summary).replace(scratch, "."))).write()


def main(out):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "made")).mkdir()
        write_inputs(folder)
        write_results(folder)
        forget_paths(folder, scratch)
        shutil.copytree(folder, out, ignore=shutil.ignore_patterns(".lock"))
        expected = {name: use(folder) for name, use in (uses.USES | uses.SINCE_V2).items()}
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
