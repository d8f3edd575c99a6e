"""What a user does with each stored folder. Each function takes a release's fixtures, and returns what it found."""

from functools import partial

import pandas as pd
import torch

import workbench as wb
from tests.train.support import fit_here
from workbench import notebook

QUERY = "The wool fair of Vesna"


def build_corpus(folder):
    return wb.Corpus.build(folder / "texts.jsonl", folder / "corpus", None, 1, vocab_size=270, split_sentences=True)


def trainer(folder):
    model = wb.ModelConfig(kind="gpt", layers=2, hidden=4, heads=2, dropout=0.0, init_std=0.3)
    config = wb.TrainConfig(
        train_steps=4, global_batch_size=2, seq_length=16, lr=0.02, warmup_steps=1, log_every=1, val_every=2
    )
    return wb.Trainer(
        model, wb.Corpus.open(folder / "corpus"), folder / "run", config, valid_fraction=0.2, device="cpu"
    )


def corpus(folder):
    opened = wb.Corpus.open(folder / "corpus")
    return {
        "tokens": opened.num_tokens,
        "document": [opened.title(4), opened.text(4), *opened.source(4), opened[4][-4:].tolist()],
        "held out": opened.split(0.25)[1].ids.tolist(),
        "sentences": len(wb.ICTBlocks(opened, seq_length=64)),
    }


def retro(name, folder):
    inspector, columns = wb.RetroInspector(folder / name), ["chunk", "title", "score", "text", "continuation"]
    return {
        "samples": [inspector.get_pt_num_samples(split) for split in ("train", "valid")],
        "neighbours": [inspector.neighbors(0, 1, split)[columns].to_numpy().tolist() for split in ("train", "valid")],
        "search": inspector.search(QUERY, k=2).score.tolist(),
    }


def updated(folder):
    inspector, columns = wb.RetroInspector(folder / "retro-updated"), ["dataset", "document", "year", "score"]
    return [table[columns].to_numpy().tolist() for table in (inspector.neighbors(0, 1), inspector.search(QUERY, k=30))]


def suffixes(folder):
    index = wb.SuffixIndex.open(folder / "suffixes")
    tables = index.find("wool", 3), index.next_tokens("The"), index.contamination([QUERY], 4)
    return [index.count("Vesna"), *(table.to_numpy().tolist() for table in tables)]


def datastore(folder):
    opened = wb.Datastore.open(folder / "datastore")
    found = opened.search(opened.keys[7], 2)[0]
    scores = wb.perplexity(folder / "huggingface", QUERY, {"it": wb.KNNLM(opened, 4)})
    return [repr(opened), opened.values[:4].tolist(), found.tolist(), scores.summary().loss.tolist()]


def scores(folder):
    opened = wb.Scores.open(folder / "scores")
    return [repr(opened), opened.summary().gain_high.tolist(), opened.evidence.text.iloc[-1], repr(opened.browse())]


def answers(folder):
    opened = wb.Answers.open(folder / "answers")
    return [repr(opened), opened.summary().f1.tolist(), opened.table.prompt.tolist()]


def evaluation(folder):
    opened = wb.Evaluation.open(folder / "evaluation")
    return [repr(opened), opened.summary().loss.tolist(), opened.neighbors.title.tolist()]


def embeddings(name, folder):
    opened = wb.Embeddings(folder / name)
    return {
        "last": [int(opened.ids[-1]), opened.block_data[-1].tolist(), opened.vectors[-1].tolist()],
        "query": opened.embedder.embed([QUERY], queries=True).tolist(),
    }


def lsh(folder):
    index, query = wb.LSHIndex.open(folder / "lsh", folder / "embeddings"), [[0.5, -0.2, 0.7, 0.1]]
    return {
        "tuned": repr(index.setting),
        "search": [found.tolist() for found in (index.hash(query), *index.search(query, 3))],
        "added": index.add(query).tolist(),
    }


def buckets(folder):
    return pd.read_parquet(folder / "lsh-buckets" / "buckets.parquet").tail(3).to_numpy().tolist()


@torch.no_grad()
def checkpoint(name, folder):
    logits = wb.load_model(folder / name)(torch.tensor([[5, 70, 269]])).logits
    return {"step": wb.Checkpoint(folder / name).iteration, "logits": logits[0, -1, 100:104].tolist()}


def run(folder):
    before = repr(wb.Run(folder / "run"))
    return {"before": before, "losses": fit_here(trainer(folder)).metrics.loss.tolist()}


def sweep(folder):
    table = notebook.sweep(folder / "square.ipynb", {"n": [7]}, folder / "sweep", results={"square": "square"})
    if table.error[0]:
        raise wb.WorkbenchError(table.error[0])
    return {"square": table.square.tolist(), "points": len(list((folder / "sweep").iterdir()))}


USES = {
    "corpus": corpus,
    **{f"retro-{index}": partial(retro, f"retro-{index}") for index in ("exact", "faiss", "lists", "bm25", "lsh")},
    **{name: partial(embeddings, name) for name in ("embeddings", "embeddings-biencoder")},
    "lsh": lsh,
    "lsh-buckets": buckets,
    **{name: partial(checkpoint, name) for name in ("checkpoint", "megatron", "huggingface")},
    "run": run,
    "sweep": sweep,
}
SINCE_V2 = {"retro-updated": updated, "suffixes": suffixes}
SINCE_V2 |= {"datastore": datastore, "scores": scores, "answers": answers, "evaluation": evaluation}
