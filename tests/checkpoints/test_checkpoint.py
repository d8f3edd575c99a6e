import matplotlib.pyplot as plt
import pytest
import torch

from tests.checkpoints.helpers import editing, saved
from workbench.checkpoints import Checkpoint, load_model
from workbench.train import Layout


def test_description(golden):
    checkpoint = Checkpoint(golden / "bert/tp2pp2")
    assert (checkpoint.format, checkpoint.config.kind, checkpoint.iteration) == ("megatron", "bert", 10)
    assert (checkpoint.layout.tp, checkpoint.layout.pp, checkpoint.counters["consumed_train_samples"]) == (2, 2, 30)
    assert Layout(tp=2, pp=2) == checkpoint.layout != Layout(tp=2)
    table = checkpoint.tensors.set_index("name")
    assert table["parameters"].sum() == sum(weight.numel() for weight in load_model(checkpoint).parameters())
    assert table.loc["layers.3.mlp.down.weight", ["shape", "split_axis"]].tolist() == [(32, 128), 1]
    assert table["split_axis"].isna()["norm.weight"]
    assert "tensor 2 × pipeline 2" in checkpoint._repr_html_()


def test_shards_show_interleaving_and_the_tied_copy(golden):
    shards = Checkpoint(golden / "gpt-bf16-interleaved/tp1pp4").shards
    assert list(shards.columns) == ["embedding", *(f"layer {number}" for number in range(8)), "head"]
    held = {file: list(row[row > 0].index) for file, row in shards.iterrows()}
    assert held["mp_rank_00_001"] == ["layer 1", "layer 5"]
    assert held["mp_rank_00_003"] == ["embedding", "layer 3", "layer 7", "head"]


@pytest.mark.parametrize("name", ["gpt/tp2pp2", "gpt-core/torch_dist", "ict/tp1pp1", "retro/tp2pp1"])
def test_the_drawing_has_a_row_for_each_file(golden, name):
    checkpoint = Checkpoint(golden / name)
    assert (checkpoint.shards.sum() > 0.999).all()
    ax = checkpoint.plot()
    assert [label.get_text() for label in ax.get_yticklabels()] == list(checkpoint.shards.index)
    plt.close(ax.figure)


def test_diff_ignores_layout_and_finds_a_change(golden, copy_of):
    source = copy_of("gpt/tp1pp1")
    with editing(next(source.rglob("*.pt"))) as content:
        layers = content["model"]["language_model"]["encoder"]
        key = "layers.2.self_attention.query_key_value.bias"
        layers[key] = layers[key].index_add(0, torch.tensor([8]), torch.tensor([0.5]))  # The first head's key.
    table = Checkpoint(golden / "gpt/tp4pp1", true_vocab_size=290).diff(source)
    (changed,) = table[table["status"] != "equal"].itertuples()
    assert (changed.name, changed.max_difference) == ("layers.2.attention.key.bias", pytest.approx(0.5))


def test_diff_of_other_architectures(tmp_path):
    here, there = saved(tmp_path / "a", layers=3)[1], saved(tmp_path / "b", ffn_hidden=8, token_types=2)[1]
    status = Checkpoint(here).diff(Checkpoint(there)).set_index("name")["status"]
    names = ["layers.2.mlp.up.bias", "embedding.token_types.weight", "layers.0.mlp.up.bias"]
    assert status[names].tolist() == ["only here", "only there", "other shape"]
