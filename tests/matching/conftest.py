import pytest

import workbench as wb
from tests.matching.scan import PROSE


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """A corpus with a byte-level tokenizer of its own, and its index of several shards."""
    folder = tmp_path_factory.mktemp("prose")
    records = [{"title": title, "text": text} for title, text in PROSE.items()]
    corpus = wb.Corpus.build(records, folder / "corpus", None, 1, vocab_size=420)
    return corpus, wb.SuffixIndex.build(corpus, folder / "suffixes", 1, shard_tokens=100)
