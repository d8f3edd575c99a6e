"""A tiny GPT-2 in transformers' format, and a database of the built-in sample that none of ``texts`` is in."""

import pytest

import workbench as wb
from tests.retro.models import tiny_model, transformers_model

WINDOW = 96


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("scoring")


@pytest.fixture(scope="session")
def folder(home, sample_retro):
    """The model's folder. Opened by this path, it runs as our own transformer."""
    transformers_model(sample_retro, "gpt2", WINDOW).save_pretrained(home / "model")
    sample_retro.tokenizer.save(home / "model")
    return home / "model"


@pytest.fixture(scope="session")
def theirs(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


@pytest.fixture(scope="session")
def ours(folder):
    return wb.load_model(folder)


@pytest.fixture(scope="session")
def retro_model(sample_retro):
    return tiny_model(sample_retro, chunk_length=32)


@pytest.fixture(scope="session")
def train(sample_corpus):
    return sample_corpus.split(0.1)[0].select(range(30))


@pytest.fixture(scope="session")
def texts(sample_corpus, sample_retro):
    valid = sample_corpus.split(0.1)[1]
    return [valid.text(number) for number in range(12)]


@pytest.fixture(scope="session")
def datastore(home, ours, train):
    return wb.Datastore.build(ours, train, home / "datastore")


@pytest.fixture(scope="session")
def suffixes(home, train):
    return wb.SuffixIndex.build(train, home / "suffixes", workers=1, shard_tokens=2000)


@pytest.fixture(scope="session")
def methods(sample_retro, datastore, suffixes):
    return {
        "in context": wb.InContext(sample_retro, stride=8),
        "kNN-LM": wb.KNNLM(datastore, k=16, temperature=8),
        "∞-gram": wb.InfiniGram(suffixes),
    }


@pytest.fixture(scope="session")
def scores(ours, texts, methods):
    return wb.perplexity(ours, texts[:6], methods, allow_seen=True)
