import shutil

import torch

import workbench as wb
from tests.train.support import fit_here, make_corpus, make_trainer


def test_a_checkpoint_is_inspected_and_resharded_without_its_run_corpus_or_tokenizer(tmp_path):
    run = fit_here(make_trainer(make_corpus(tmp_path / "work/corpus", 30), tmp_path / "work/run", train_steps=2))
    ids = torch.arange(12)[None]
    expected = wb.load_model(run.last)(ids).logits
    bare = wb.convert(run.last, tmp_path / "bare", "megatron", optimizer=False).path
    alone = shutil.move(run.last, tmp_path / "alone")
    shutil.rmtree(tmp_path / "work")
    tokenizer = list(bare.rglob("*token*.json"))
    assert tokenizer
    for file in tokenizer:
        file.unlink()
    for source, format in ((alone, "workbench"), (bare, "megatron")):
        checkpoint = wb.Checkpoint(source)
        assert checkpoint.iteration == 2 and checkpoint.tensors.parameters.sum() == checkpoint.num_parameters
        resharded = wb.convert(checkpoint, tmp_path / format, format, tp=2, pp=2)
        assert torch.equal(wb.load_model(resharded)(ids).logits, expected)
