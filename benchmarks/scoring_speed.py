"""wb.perplexity beside the plain loops over transformers that it replaces, in CPU seconds, with the same numbers.

    python benchmarks/scoring_speed.py [--repeats 3] [CASE ...]

plain      gpt2, beside the loop of transformers' perplexity tutorial, with its stride of 512
context    distilgpt2 with a BM25 passage every 4 tokens, beside one full forward pass for each stride

The text is docstrings. The workbench's time includes its check for seen text, and in context also the model alone and
the control with random passages, which the baseline does not compute.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from _measure import interleaved
from transformers import AutoModelForCausalLM

import workbench as wb
from workbench import notebook

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"


@torch.no_grad()
def tutorial(model, ids, max_length=1024, stride=512):
    """The mean loss. Each window's is weighted by its exact number of targets."""
    total, done = 0.0, 0
    for begin in range(0, ids.shape[1], stride):
        end = min(begin + max_length, ids.shape[1])
        inputs = ids[:, begin:end]
        labels = inputs.clone()
        labels[:, : done - end] = -100
        total += model(inputs, labels=labels).loss.item() * (end - max(done, 1))
        if (done := end) == ids.shape[1]:
            return total / (end - 1)


def plain(corpus, _folder):
    ids = np.concatenate([corpus[number][:-1] for number in range(100)])[:4096]
    text = corpus.tokenizer.decode(ids)
    ours, theirs = wb.load_model(GPT2), AutoModelForCausalLM.from_pretrained(GPT2)
    return {
        # The tutorial's 1,024 tokens include the last target, so they are a window of 1,023 inputs.
        "workbench": lambda: wb.perplexity(ours, text, window=1023, stride=512).summary().loss["none"],
        "the tutorial's loop": lambda: tutorial(theirs, torch.tensor([corpus.tokenizer.encode(text)])),
    }


@torch.no_grad()
def pass_for_each_stride(model, retro, texts, only_needed_logits=False):
    tokenizer, losses = retro.tokenizer, []
    for ids in map(tokenizer.encode, texts):
        for known in range(0, len(ids), 4):
            query, passage = tokenizer.decode(ids[max(known - 32, 0) : known]), []
            if query.strip() and len(found := retro.search(query, 1)):
                passage = tokenizer.encode(found.text[0] + found.continuation[0])[:256] + tokenizer.encode("\n\n")
            targets = torch.tensor(ids[max(known, 1) : known + 4])
            inputs = torch.tensor([passage + ids[: known + 4][:-1]])
            logits = model(inputs, logits_to_keep=len(targets) * only_needed_logits).logits[0, -len(targets) :]
            losses += torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist()
    return np.mean(losses)


def context(corpus, folder):
    retro, valid = wb.build_retro(corpus, folder / "retro", 64, 128, index="bm25", num_neighbors=1), corpus.split()[1]
    chosen = np.random.default_rng(0).choice(np.flatnonzero(valid.lengths > 128), 3, replace=False)
    texts = [corpus.tokenizer.decode(valid[number][:128]) for number in chosen]
    ours, theirs = wb.load_model(DISTILGPT2), AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    methods = {"it": wb.InContext(retro)}
    return {
        "workbench": lambda: wb.perplexity(ours, texts, methods, allow_seen=True).summary().loss["it"],
        "a full pass for each stride": lambda: pass_for_each_stride(theirs, retro, texts),
        "the same, with logits_to_keep": lambda: pass_for_each_stride(theirs, retro, texts, only_needed_logits=True),
    }


CASES = {"plain": plain, "context": context}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="keep the corpus and its neighbors here")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        corpus = notebook.corpus("docstrings", folder / "corpus", GPT2)
        for case in options.cases:
            losses, works = {}, CASES[case](corpus, folder)
            timed = {name: lambda n=name, w=work, found=losses: found.update({n: w()}) for name, work in works.items()}
            times = interleaved(timed, options.repeats, time.process_time)
            for name, spent in times.items():
                print(f"{case}, {name}: {spent:.1f} s, {spent / times['workbench']:.2f}x, loss {losses[name]:.6f}")
            assert np.ptp(list(losses.values())) < 1e-4
