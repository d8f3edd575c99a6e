"""Generated text, and timing on a device that works asynchronously."""

import time

import numpy as np
import tokenizers
import torch

import workbench as wb

SPECIAL = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}


def word_tokenizer(size):
    """A tokenizer of transformers, in which the word ``w7`` has id 7."""
    import transformers

    words = [*SPECIAL.values(), *(f"w{number}" for number in range(len(SPECIAL), size))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: n for n, w in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL)


def texts(count, length, vocabulary):
    words = np.array([f"w{number}" for number in range(len(SPECIAL), vocabulary)], object)
    return [" ".join(row) for row in words[np.random.default_rng(0).integers(len(words), size=(count, length))]]


def corpus(folder, tokens, length, vocabulary):
    word_tokenizer(vocabulary).save_pretrained(folder / "tokenizer")
    records = [{"text": text} for text in texts(tokens // length, length, vocabulary)]
    return wb.Corpus.build(records, folder / "corpus", folder / "tokenizer", 1, engine="tokenizers")


def seconds(work, device):
    wait = torch.cpu.synchronize if device == "cpu" else torch.accelerator.synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began
