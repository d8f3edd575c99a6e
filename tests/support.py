"""Helpers that several test packages share."""

import json
import os
import shutil
import tempfile
import time
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import workbench as wb


def write_jsonl(path, records):
    lines = (json.dumps({"text": record} if isinstance(record, str) else record) + "\n" for record in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def texts_of(corpus):
    return [corpus.text(index) for index in range(len(corpus))]


def word_tokenizer(size):
    """The word ``w7`` has id 7, and the last id is the end token."""
    import tokenizers

    vocabulary = {f"w{number}": number for number in range(size - 1)} | {"<|endoftext|>": size - 1}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return wb.Tokenizer.load(backend)


def corpus_of_ids(out, documents, size=1000, **columns):
    frame = pd.DataFrame({"text": [" ".join(f"w{token}" for token in ids) for ids in documents], **columns})
    return wb.Corpus.build(frame, out, word_tokenizer(size), group_field="group" if "group" in columns else None)


def bag_of_words(texts):
    """An embedder that a test can recompute. Its vectors have unequal lengths."""
    vectors = np.zeros((len(texts), 48))
    for row, text in enumerate(texts):
        for word in text.split():
            vectors[row] += np.random.default_rng(zlib.crc32(word.encode())).normal(size=48)
    return vectors


def snapshot(folder):
    """Every published file's bytes, by relative path."""
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    named = {file.relative_to(folder): file for file in files}
    return {str(name): file.read_bytes() for name, file in named.items() if not any(p[0] == "." for p in name.parts)}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


@contextmanager
def scratch_folder(gigabytes):
    """A folder that is deleted afterwards. It lies in memory if twice that much is free, which can save minutes."""
    memory = Path("/dev/shm")
    usable = memory.is_dir() and not os.statvfs(memory).f_flag & os.ST_NOEXEC
    roomy = usable and min(shutil.disk_usage(memory).free, psutil.virtual_memory().available) > 2e9 * gigabytes
    with tempfile.TemporaryDirectory(prefix="workbench-test-", dir=memory if roomy else None) as folder:
        yield Path(folder)


@contextmanager
def index_shards_of(rows):
    """Fill an IVF index by shards at any size."""
    from workbench.retrieval.indexes import approximate

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(approximate, "SHARD_ROWS", rows)
        yield
