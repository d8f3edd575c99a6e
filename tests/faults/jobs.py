"""Everything that writes a result, on tiny inputs. ``job(inputs, out, seed)`` gives another result for each seed."""

import hashlib
import os
import signal
from functools import partial

import numpy as np
import safetensors.numpy

import workbench as wb
from tests.support import bag_of_words, index_shards_of, snapshot, write_jsonl
from tests.train.support import fit_here, make_trainer, sentences, tiny
from workbench import launch, store
from workbench.train.loop import train


def make_inputs(inputs):
    texts = sentences(70)
    write_jsonl(inputs / "texts.jsonl", texts[:60])
    write_jsonl(inputs / "more.jsonl", texts[60:])
    text = wb.Corpus.build(inputs / "texts.jsonl", inputs / "corpus", None, 1, vocab_size=301)
    wb.Corpus.build(inputs / "more.jsonl", inputs / "more", text.tokenizer, 1)
    for seed in (0, 1):
        wb.build_retro(text, inputs / f"retro-{seed}", 16, 32, 0.2, "tfidf-8", num_neighbors=2, seed=seed)
    wb.IndexBuilder(bag_of_words, texts, inputs / "embeddings").build_and_save_index()
    lsh(inputs, inputs / "lsh", 0)
    fit_here(make_trainer(text, inputs / "run", train_steps=1))


def corpus(inputs, out, seed):
    options = {"vocab_size": 290 + seed, "shard_bytes": 3000, "split_sentences": seed == 0}
    wb.Corpus.build(inputs / "texts.jsonl", out, None, 1, overwrite=True, **options)


def retro(inputs, out, seed, **options):
    text = wb.Corpus.open(inputs / "corpus")
    wb.build_retro(text, out, 16, 32, 0.2, "tfidf-8", num_neighbors=2, seed=seed, overwrite=True, **options)


def retro_by_shards(inputs, out, seed):
    with index_shards_of(100):
        retro(inputs, out, seed, index="IVF2,SQ8", workers=1)
    assert list(out.glob("index-*/index.lists"))


def neighbors_for(inputs, out, seed):
    wb.RetroInspector(inputs / f"retro-{seed}").neighbors_for(wb.Corpus.open(inputs / "more"), out, overwrite=True)


def embeddings(inputs, out, seed):
    texts = sentences(30, seed)
    wb.IndexBuilder("tfidf-8", texts, out, dump=seed == 0, overwrite=True).build_and_save_index()


def suffixes(inputs, out, seed):
    wb.SuffixIndex.build(wb.Corpus.open(inputs / "corpus"), out, 1, shard_tokens=1000 + 500 * seed, overwrite=True)


def scores(inputs, out, seed):
    wb.perplexity(inputs / "run", sentences(12, 5), stride=4 + seed, out=out, overwrite=True)


def lsh(inputs, out, seed):
    wb.LSHIndex.build(wb.Embeddings(inputs / "embeddings"), out, 4, 2, seed, overwrite=True)


def lsh_add(inputs, out, seed):
    """Seed 0 is the index before the addition."""
    if seed == 0:
        lsh(inputs, out, 0)
    else:
        wb.LSHIndex.open(out).add(np.random.default_rng(0).normal(size=(9, 48)))


def lsh_export(inputs, out, seed):
    wb.LSHIndex.open(inputs / "lsh").export(out, overwrite=True)


def convert(format, inputs, out, seed):
    layout = {} if format == "huggingface" else {"tp": 2, "pp": 2 - seed}
    wb.convert(inputs / "run", out, format, dtype=("float16", "float32")[seed], overwrite=True, **layout)


def run(inputs, out, seed):
    """``fit()``, with the worker's function called here, where the fault is."""
    settings = {"train_steps": 4, "save_every": 1, "keep_checkpoints": 2, "val_every": 2, "seed": seed}
    model = tiny(layers=1, dropout=0.2)
    trainer = make_trainer(wb.Corpus.open(inputs / "corpus"), out, model, None, {"overwrite": True}, **settings)
    if not trainer._continues() or trainer._reached() < 4:
        with store.writer_lock(out):
            assignment = trainer._prepare(4)
        train(launch.Worker(0, 1, 0, "cpu", out), assignment)
    trainer.fit()


JOBS = {
    "corpus": corpus,
    "retro": retro,
    **{f"retro-{index}": partial(retro, index=index) for index in ("bm25", "lsh", "hybrid")},
    "retro-faiss": partial(retro, index="IVF2,Flat"),
    "retro-shards": retro_by_shards,
    "neighbors-for": neighbors_for,
    "embeddings": embeddings,
    "suffixes": suffixes,
    "scores": scores,
    "lsh": lsh,
    "lsh-add": lsh_add,
    "lsh-export": lsh_export,
    **{f"to-{format}": partial(convert, format) for format in ("megatron", "huggingface", "workbench")},
    "run": run,
}


def embed_on_workers(out, workers, order):
    """While the file ``order`` exists, the worker that has the last shard kills whom it names, and would never end."""
    caller = os.getpid()

    def embed(texts):
        if "4100" in texts and os.getpid() != caller and order.exists():
            os.kill(caller if order.read_text() == "caller" else os.getpid(), signal.SIGKILL)
            signal.pause()
        return [[int(text), 1] for text in texts]

    wb.IndexBuilder(embed, list(map(str, range(4200))), out, workers).build_and_save_index()


def read_everything(inputs):
    text, index = wb.Corpus.open(inputs / "corpus"), wb.LSHIndex.open(inputs / "lsh")
    inspector = wb.build_retro(text, inputs / "retro-0", 16, 32, 0.2, "tfidf-8", num_neighbors=2)
    tables = [inspector.neighbors(0, 0), inspector.search(sentences(1)[0]), inspector.audit()]
    tables += [wb.Run(inputs / "run").metrics, wb.Checkpoint(inputs / "run").tensors]
    shown = [inspector.browse(), index.tune(), index.search(index.vectors[:2]), wb.Run(inputs / "run")]
    return [table.to_csv() for table in tables], list(map(repr, shown)), wb.verify(inputs / "retro-0")


def find_text(inputs, out):
    inspector = wb.RetroInspector(inputs / "retro-0")
    if out:
        inspector.index_text(out, workers=1)
    return len(inspector.find(sentences(70)[0]))


def _tensor_digest(file):
    tensors = safetensors.numpy.load_file(file)  # The file's own bytes vary, with the order of its header.
    return store.fingerprint(*(tensors[name] for name in sorted(tensors)))


def content(out):
    """A digest of each file; of a run, all but its timings and the random name of each checkpoint."""
    found = wb.Run(out) if store.open_folder(out).kind == "run" else None  # Opening completes an interrupted swap.
    files = {name: hashlib.md5(data).hexdigest() for name, data in snapshot(out).items()}
    if found is None:
        return files
    weights = {name: _tensor_digest(out / name) for name in files if name.endswith(".safetensors")}
    return weights | {"state": found.state, "metrics": found.metrics[["step", "loss", "val_loss"]].to_csv()}
