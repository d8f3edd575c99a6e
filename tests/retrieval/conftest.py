import pytest

import workbench as wb
from tests.train.support import fit_here
from workbench.corpus import ICTBlocks


@pytest.fixture(scope="session")
def sample_blocks(sample_corpus):
    return ICTBlocks(sample_corpus, 64)


@pytest.fixture(scope="session")
def retriever_run(sample_blocks, tmp_path_factory):
    """Two small transformer towers, trained just enough to differ."""
    model = wb.ModelConfig(kind="biencoder", layers=1, hidden=32, pooling="mean", projection=16, max_positions=256)
    config = wb.TrainConfig(train_steps=5, lr=1e-2, val_every=0)
    return fit_here(wb.Trainer(model, sample_blocks, tmp_path_factory.mktemp("retriever"), config, device="cpu"))
