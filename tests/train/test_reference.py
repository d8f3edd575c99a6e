"""Our loop against a plain one around transformers' models, on the same batches."""

import numpy as np
import pytest
import torch
import transformers

import workbench as wb
from tests.train.support import assert_same_curves, fit_here, fit_together, make_trainer
from workbench.train.batches import valid_batch

BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
BERT |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "max_position_embeddings": 40}
MODELS = {
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 32,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    },
    "roberta": BERT,
    "bert": BERT,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64, "dropout": 0, "attention_dropout": 0},
    "longformer": BERT | {"attention_window": 8},
}


def saved_model(name, corpus, folder):
    tokens = {"pad_token_id": corpus.tokenizer.pad_id, "bos_token_id": 1, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(name, vocab_size=301, initializer_range=0.1, **MODELS[name], **tokens)
    torch.manual_seed(0)
    model = (transformers.AutoModelForCausalLM if name == "gpt2" else transformers.AutoModelForMaskedLM).from_config(
        config
    )
    model.save_pretrained(folder)
    return model


def mean_loss(model, batch):
    mask = torch.from_numpy(batch["attention_mask"]).long() if "attention_mask" in batch else None
    logits = model(input_ids=torch.from_numpy(batch["input_ids"]), attention_mask=mask).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch["labels"]).flatten())


@pytest.mark.parametrize("name", MODELS)
def test_steps_equal_a_plain_transformers_loop(corpus, tmp_path, name):
    model = saved_model(name, corpus, tmp_path / "model")
    settings = {"train_steps": 5, "weight_decay": 0.5, "grad_clip": 0.5, "seq_length": 20, "val_samples": None}
    trainer = make_trainer(corpus, tmp_path / "run", tmp_path / "model", **settings)
    metrics = fit_here(trainer).metrics

    plain = {name for name, _ in model.named_parameters() if "bias" in name or "norm" in name.lower() or "ln_" in name}
    groups = [
        {"params": [p for name, p in model.named_parameters() if (name in plain) == free], "weight_decay": decay}
        for free, decay in ((True, 0.0), (False, 0.5))
    ]
    optimizer = torch.optim.AdamW(groups)
    for step, lr in enumerate([2.5e-3, 5e-3, 5e-3, 5e-3 * 2 / 3, 5e-3 / 3], 1):
        for group in optimizer.param_groups:
            group["lr"] = lr
        loss = mean_loss(model.train(), trainer.batch(step))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        row = metrics.iloc[step - 1]
        np.testing.assert_allclose([row.lr, row.loss, row.grad_norm], [lr, loss.item(), norm], atol=1e-4, rtol=0)

    count = len(trainer.objective.valid)
    assert count % 8, "the last validation batch should need filling up"
    everything = valid_batch(trainer.objective.valid, wb.TrainConfig(global_batch_size=count), 0)
    assert sorted(everything["sample"]) == list(range(count))
    assert metrics.val_loss.iloc[-1] == pytest.approx(mean_loss(model.eval(), everything).item(), abs=1e-4)


@pytest.mark.slow
def test_other_masked_models_train_data_parallel_only(corpus, tmp_path):
    trainers, expected = {}, {}
    for name, layout in {"longformer": wb.Layout(dp=2), "distilbert": wb.Layout(dp=2, sharded=True)}.items():
        saved_model(name, corpus, tmp_path / name)
        expected[name] = fit_here(make_trainer(corpus, tmp_path / f"{name}-1", tmp_path / name))
        fit_here(make_trainer(corpus, tmp_path / f"{name}-2", tmp_path / name), until=3)
        trainers[name] = make_trainer(
            corpus, tmp_path / f"{name}-2", tmp_path / name, layout, activation_checkpointing=True
        )
        with pytest.raises(wb.WorkbenchError, match=r"data-parallel only.*Layout\(tp=1, pp=1, dp=2\)"):
            make_trainer(corpus, tmp_path / "no", tmp_path / name, wb.Layout(tp=2))
    for name, run in fit_together(trainers).items():
        assert_same_curves(run, expected[name])
        assert len(run.fill_mask("abc [MASK] def")) == 5
