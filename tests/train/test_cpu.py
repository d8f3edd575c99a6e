"""The CPU's shortcuts against plain autograd in float64, at sizes that take them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.models.tiny import tiny_model, tokens
from tests.train.support import assert_same_curves, fit_here, make_trainer, tiny
from tests.train.test_reference import saved_model
from workbench.models import onednn
from workbench.train import cpu


@pytest.fixture(autouse=True, params=[False, True], ids=["mkl", "onednn"])
def products(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(onednn, "_onednn_is_faster", lambda: request.param)
    monkeypatch.setattr(onednn, "_SMALL_PRODUCT", 1)
    monkeypatch.setattr(cpu, "_BLOCK_ROWS", 16)
    monkeypatch.setattr(cpu, "_LARGE_WEIGHT", 1)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_loss_and_accumulated_gradients_equal_autograds(kind, frozen):
    model = tiny_model(kind=kind).requires_grad_()
    model.embedding.words.weight.detach().mul_(100)  # Logits beyond the range of exp.
    model.embedding.words.weight.requires_grad_(not frozen)
    plain = copy.deepcopy(model).double()
    cpu.speed_up(model, own_gradients=True)
    head_loss = cpu.HeadLoss(model.head)
    for seed in range(3):  # Later passes get the memory of earlier gradients, unless those are still held.
        ids, labels = tokens(2, 9, seed=seed), tokens(18, seed=seed + 9)
        labels[:5] = torch.tensor([-100, 0, 15, 16, 36])
        loss = head_loss(model.run_layers(model.embedding(ids)).flatten(0, 1), labels)
        expected = F.cross_entropy(plain(ids).logits.flatten(0, 1), labels, reduction="sum")
        assert_close(loss, expected.float(), rtol=1e-5, atol=0)
        (loss / 7).backward()
        (expected / 7).backward()
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-3, check_dtype=False, msg=lambda m, n=name: n + m)


def test_a_table_without_a_head_gets_a_dense_gradient():
    model, ids = tiny_model().requires_grad_(), torch.tensor([[3, 5, 3]])
    cpu.speed_up(model, own_gradients=True)
    for _ in range(2):
        model.embedding(ids).sum().backward()
    assert model.embedding.words.weight.grad[:7, 0].tolist() == [0, 0, 0, 4, 0, 2, 0]


def test_no_targets_give_no_loss_and_no_gradient():
    model, hidden = tiny_model(kind="bert").requires_grad_(), torch.randn(3, 16)
    loss = cpu.HeadLoss(model.head)(hidden, torch.full((3,), -100))
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.head.parameters())


@pytest.mark.parametrize("kind", ["bert", "longformer"])
def test_a_run_equals_one_without_the_shortcuts(corpus, tmp_path, monkeypatch, kind):
    model = tiny("bert", dropout=0.1)
    if kind == "longformer":  # It changes its projections' results in place.
        saved_model(kind, corpus, model := tmp_path / "model")

    def fit(name):
        return fit_here(make_trainer(corpus, tmp_path / name, model, train_steps=3, activation_checkpointing=True))

    fast = fit("fast")
    monkeypatch.setattr(cpu, "speed_up", lambda *_, **__: None)
    monkeypatch.setattr(cpu, "HeadLoss", lambda head: lambda x, y: F.cross_entropy(head(x), y, reduction="sum"))
    assert_same_curves(fast, fit("plain"))
