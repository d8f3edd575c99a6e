"""Checkpoints on their way through the trainer."""

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import workbench as wb
from tests.checkpoints.helpers import TOLERANCE, error_against_megatron
from tests.train.support import fit_here, fit_together

pytestmark = pytest.mark.slow


def text(shared, folder, tokenizer):
    lines = (shared / "corpora/wikitext-2/test.raw.txt").read_text(encoding="utf-8").splitlines()
    (file := folder / "text.txt").write_text("\n".join([line for line in lines if len(line) > 200][:40]), "utf-8")
    return wb.Corpus.build(file, folder / "corpus", tokenizer=tokenizer, workers=1)


def test_gpt2_goes_through_megatron_and_training_back_to_transformers(shared, hub, tmp_path):
    name = hub("openai-community/gpt2")
    megatron = wb.convert(name, tmp_path / "megatron", "megatron", tp=4, pp=3)
    assert (len(megatron.shards), megatron.config.vocab_rows) == (12, 50688)
    corpus = text(shared, tmp_path, name)
    config = wb.TrainConfig(train_steps=3, global_batch_size=2, seq_length=16, lr=1e-4, log_every=1)
    run = wb.Trainer(megatron, corpus, tmp_path / "run", config, wb.Layout(tp=2), valid_fraction=0).fit()
    assert run.metrics["loss"].max() < 8  # Untrained weights would give 10.8.
    result = wb.Checkpoint(tmp_path / "run")
    assert (result.layout, result.diff(name)["status"].eq("different").mean() > 0.9) == ((2, 1, 1), True)
    with pytest.warns(UserWarning, match="weights and counters only"):
        wb.convert(run.last, tmp_path / "back", "huggingface")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(report.values())
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")(corpus.text(0), return_tensors="pt").input_ids
    with torch.no_grad():
        assert_close(wb.load_model(run.last)(ids[:, :64]).logits, theirs(ids[:, :64]).logits, atol=1e-4, rtol=0)


def test_a_resharded_checkpoint_resumes_as_if_unbroken(shared, golden, tmp_path):
    corpus = text(shared, tmp_path, golden / "gpt/vocab.json")
    config = wb.TrainConfig(train_steps=6, seq_length=16, warmup_steps=2, log_every=1, save_every=3)
    options = {"config": config, "valid_fraction": 0, "model_settings": {"dropout": 0.0}, "device": "cpu"}
    unbroken = fit_here(wb.Trainer(golden / "gpt/tp2pp2", corpus, tmp_path / "unbroken", **options))
    middle = wb.convert(tmp_path / "unbroken/checkpoints/step-00000003", tmp_path / "middle", "workbench", tp=4, pp=2)
    resumed = fit_here(wb.Trainer(middle, corpus, tmp_path / "resumed", resume=middle, **options))
    columns = ["step", "loss", "grad_norm", "lr"]
    np.testing.assert_allclose(resumed.metrics[columns], unbroken.metrics[columns][3:], atol=1e-6)
    with pytest.warns(UserWarning, match="cannot resume"):
        exported = wb.convert(middle, tmp_path / "exported")
    assert (exported.iteration, exported.counters["consumed_train_samples"]) == (3, 24)
    assert exported.args["make_vocab_size_divisible_by"] == 8  # The source's arguments came through the run.
    with pytest.raises(wb.WorkbenchError, match="weights only"):
        wb.Trainer(exported, corpus, tmp_path / "refused", resume=exported, **options)


def test_megatrons_bert_arrives_unchanged_at_another_layout(shared, golden, tmp_path):
    corpus = text(shared, tmp_path, golden / "bert-v2/vocab.txt")
    config = wb.TrainConfig(train_steps=1, seq_length=16, lr=1e-12)
    layout = wb.Layout(pp=2)
    trainer = wb.Trainer(golden / "bert-v2/tp2", corpus, tmp_path / "run", config, layout, valid_fraction=0)
    run = fit_together({"bert": trainer})["bert"]
    assert error_against_megatron(wb.load_model(run.last), golden / "bert-v2") < TOLERANCE
