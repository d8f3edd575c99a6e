import itertools
import json
import shutil

import numpy as np
import pytest

import workbench as wb
from workbench.corpus.indexed import read_indexed, write_index


@pytest.fixture(scope="module")
def indexed(shared):
    folder = shared / "megatron-data" / "indexed"
    return folder, json.loads((folder / "expected.json").read_text())


def documents_of(expected):
    edges = expected["document_indices"]
    return [[t for row in expected["sequences"][a:b] for t in row] for a, b in itertools.pairwise(edges)]


def test_megatrons_datasets_read_as_megatron_read_them(indexed):
    folder, datasets = indexed
    assert len(datasets) == 8
    for name, expected in datasets.items():
        corpus, dataset = wb.Corpus.open(folder / name), read_indexed(folder / name)
        assert [corpus[i].tolist() for i in range(len(corpus))] == documents_of(expected), name
        assert [dataset.sequence(i).tolist() for i in range(len(dataset.lengths))] == expected["sequences"]
        assert corpus.tokens.dtype == expected["dtype"]
    with pytest.raises(wb.WorkbenchError, match="tokenizer="):
        wb.Corpus.open(folder / "gpt_text_document").text(0)
    corpus = wb.Corpus.open(folder / "gpt_text_document.idx", folder / "tokenizer" / "gpt2-vocab.json")
    assert corpus.text(0) + "<|endoftext|>" == datasets["gpt_text_document"]["decoded"][0]
    assert sum(map(len, corpus.split(0.3))) == len(corpus)


@pytest.mark.parametrize("name", ["gpt_text_document", "int32_text_document", "ict_text_sentence"])
def test_we_write_megatrons_bytes(indexed, tmp_path, name):
    folder, datasets = indexed
    lengths, counts = np.array(datasets[name]["sequence_lengths"]), np.diff(datasets[name]["document_indices"])
    write_index(
        tmp_path / "a.idx",
        np.dtype(datasets[name]["dtype"]),
        lambda: np.array_split(lengths, 2),
        np.array_split(counts, 2),
    )
    assert (tmp_path / "a.idx").read_bytes() == (folder / f"{name}.idx").read_bytes()


@pytest.mark.parametrize("name", ["gpt_text_document", "legacy_tntidx_2304", "zero_length_core080"])
def test_a_damaged_index_gives_an_error_or_the_true_tokens(indexed, tmp_path, name):
    """Megatron's format has no checksum: a document boundary may move to another sequence, but no token is wrong."""
    folder, datasets = indexed
    shutil.copy(folder / f"{name}.bin", tmp_path / "a.bin")
    original, random = (folder / f"{name}.idx").read_bytes(), np.random.default_rng(0)
    true, refused = [token for row in datasets[name]["sequences"] for token in row], 0
    for position in range(len(original)):
        flipped = bytearray(original)
        flipped[position] ^= 1 << random.integers(8)
        for damaged in (flipped, original[:position]):
            (tmp_path / "a.idx").write_bytes(damaged)
            try:
                assert np.concatenate(list(wb.Corpus.open(tmp_path / "a"))).tolist() == true
            except wb.WorkbenchError:
                refused += 1
    assert refused > 1.5 * len(original)


def test_a_headerless_bin_is_cut_at_end_tokens(tmp_path, sample_corpus):
    np.asarray(sample_corpus.tokens).tofile(tmp_path / "train.bin")
    assert len(wb.Corpus.open(tmp_path / "train.bin")) == 1
    corpus = wb.Corpus.open(tmp_path / "train.bin", sample_corpus.tokenizer)
    assert (len(corpus), corpus.text(9)) == (240, sample_corpus.text(9))
