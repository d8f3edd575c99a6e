"""Megatron Core's checkpoints, against the files and logits of versions 0.15 and 0.19."""

import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.checkpoints.helpers import TOLERANCE, editing, error_against_megatron, quiet_convert, rank_files, saved
from tests.models.tiny import LLAMA, tiny_config, tokens
from workbench.checkpoints.megatron import write
from workbench.checkpoints.megatron.fusion import Fusion
from workbench.checkpoints.megatron.shards import TRACKER
from workbench.checkpoints.pickles import load_records
from workbench.checkpoints.pieces import Piece, fill

FAMILIES = {
    "gpt-0.15": ["torch_dist"],
    "gpt-0.19": ["torch-tp1pp1", "torch-tp2pp2", "torch_dist"],
    "llama-0.19": ["tp1pp1", "tp2pp2", "torch_dist"],
    "llama3-0.19": ["tp1pp2", "torch_dist"],
    "qwen-0.19": ["tp2pp1", "torch_dist"],
    "qwen3-0.19": ["tp2pp1", "torch_dist"],
    "llama-bf16-adam-0.19": ["torch_dist"],
}
EVERY = [f"{family}/{name}" for family, names in FAMILIES.items() for name in names]
UNSUPPORTED = {"off-by-one": "softmax_type", "mup": "use_mup", "zero-centred-gamma": "layernorm_zero_centered_gamma"}


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "megatron-core"


def test_every_shared_checkpoint_is_listed(golden):
    refused = {f"unsupported-0.19/{name}/tp1pp1" for name in UNSUPPORTED}
    assert {str(file.parent.relative_to(golden)) for file in golden.rglob(TRACKER)} == {*EVERY, *refused}


@pytest.mark.parametrize("name", EVERY)
def test_logits_are_megatrons_before_and_after_resharding_in_the_same_form(golden, tmp_path, name):
    source = wb.Checkpoint(golden / name)
    assert error_against_megatron(wb.load_model(source), source.path.parent) < TOLERANCE
    assert not source.problems()
    tp = 1 if source.layout.tp == 2 else min(2, source.config.key_value_heads)
    result = quiet_convert(source, tmp_path, tp=tp, pp=3 - source.layout.pp, true_vocab_size=100, verify=True)
    assert error_against_megatron(wb.load_model(result), source.path.parent) < TOLERANCE
    assert result.format == source.format == ("megatron-core" if name.endswith("dist") else "megatron")
    assert (result.source.megatron_names, result.dtype, result.iteration) == ("local", source.dtype, source.iteration)
    assert wb.Checkpoint(next(source.path.glob("iter_*"))).config == source.config


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_the_unsupported_checkpoints_are_refused_by_name(golden, name):
    with pytest.raises(wb.WorkbenchError, match=UNSUPPORTED[name]):
        wb.load_model(golden / "unsupported-0.19" / name / "tp1pp1")


@pytest.mark.parametrize("name", ["llama-0.19/tp2pp2", "llama3-0.19/tp1pp2", "qwen-0.19/tp2pp1", "qwen3-0.19/tp2pp1"])
def test_we_write_megatrons_own_tensors_in_both_forms(golden, tmp_path, name):
    theirs, whole = golden / name, (golden / name).with_name("torch_dist")
    wb.convert(whole, tmp_path / "ranks", "megatron", *wb.Checkpoint(theirs).layout[:2], true_vocab_size=100)
    written = rank_files(tmp_path / "ranks")
    for file, content in rank_files(theirs).items():
        tensors = {key: tensor for key, tensor in content["model"].items() if tensor is not None}
        assert written[file]["model"].keys() == content["model"].keys()
        for key, tensor in tensors.items():
            real = 100 - len(tensor) * int(re.findall(r"mp_rank_(\d+)", file)[0]) if "layers" not in key else None
            assert torch.equal(written[file]["model"][key][:real], tensor[:real]), key

    def entries(root):
        described = load_records(next(root.rglob(".metadata"))).state["state_dict_metadata"]
        sizes = {key: record.state and record.state["size"][-1] for key, record in described.items()}
        return {key: size for key, size in sizes.items() if not re.match("(rng|rerun|common)_state", key)}

    assert entries(wb.convert(theirs, tmp_path / "whole", "megatron-core", true_vocab_size=100).path) == entries(whole)


def test_pytorch_reads_what_we_write_and_we_read_its_stacked_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "_PIECE_VALUES", 80)  # Pieces of five rows cut through heads and groups.
    model, source = saved(tmp_path / "source", **LLAMA)
    folder = wb.convert(source, tmp_path / "out", tp=2, pp=2, verify=True).path / "release"
    described = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(record.size) for key, record in described.items() if hasattr(record, "size")}
    with pytest.warns(UserWarning, match="torch.distributed is disabled"):
        dcp.load(state, checkpoint_id=folder, no_dist=True)
        dcp.save(state, checkpoint_id=tmp_path / "again", no_dist=True)
    mlp = model.layers["1"].mlp
    assert torch.equal(state["decoder.layers.mlp.linear_fc1.weight"][1], torch.cat([mlp.gate.weight, mlp.up.weight]))
    for name in ("common.pt", "metadata.json"):
        shutil.copy(folder / name, tmp_path / "again")
    assert torch.equal(wb.load_model(tmp_path / "again")(tokens(2, 8)).logits, model(tokens(2, 8)).logits)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(kv_heads=st.sampled_from([1, 2, 4]), cuts=st.sets(st.integers(1, 23), max_size=4))
def test_fused_rows_are_found_wherever_the_pieces_are_cut(kv_heads, cuts):
    names = tuple(f"layers.0.attention.{name}.bias" for name in ("query", "key", "value"))
    fusion = Fusion.of(tiny_config(kv_heads=kv_heads), names)
    members = [torch.arange(rows) + 100.0 * number for number, rows in enumerate(fusion.members.values())]
    fused = torch.cat([member.view(kv_heads, -1) for member in members], 1).flatten()
    edges = [0, *sorted(cuts)]
    found = [
        fusion.separate(Piece.of(part, (at,))) for at, part in zip(edges, fused.tensor_split(edges[1:]), strict=True)
    ]
    for name, member in zip(names, members, strict=True):
        pieces = [parts[name] for parts in found if name in parts]
        assert torch.equal(fill(torch.full_like(member, -1), (0,), pieces), member)


def test_transformer_engines_names_are_read_and_kept(golden, copy_of, tmp_path):
    source = copy_of("qwen3-0.19/tp2pp1")
    for file in list(source.rglob("*.pt")):
        with editing(file) as content:
            content["model"] = {
                key.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_").replace(
                    "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
                ): tensor
                for key, tensor in content["model"].items()
            }
            keys = content["model"].keys()
    result = quiet_convert(source, tmp_path / "out", tp=1)
    assert error_against_megatron(wb.load_model(result), golden / "qwen3-0.19") < TOLERANCE
    assert [content["model"].keys() for content in rank_files(result.path).values()] == [keys]
    assert "--transformer-impl transformer_engine" in result.megatron_flags


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("num_experts", 8), ("multi_latent_attention", True), ("window_size", (7, 0)), ("rotary_percent", 0.5)],
        *[("rotary_interleaved", True), ("position_embedding_type", "yarn"), ("no_rope_freq", 4)],
        *[("rotary_seq_len_interpolation_factor", 2), ("rope_scaling_factor", 32.0), ("squared_relu", True)],
        ("normalization", "L2Norm"),
    ],
)
def test_other_mathematics_is_refused_by_name(copy_of, name, value):
    source = copy_of("llama3-0.19/tp1pp2")
    for file in list(source.rglob("*.pt")):
        with editing(file) as content:
            setattr(content["args"], name, value)
    with pytest.raises(wb.WorkbenchError, match=re.escape(f"{name}={value!r}")):
        wb.load_model(source)


def test_core_ignores_openai_gelu(copy_of):
    source = copy_of("gpt-0.19/torch-tp1pp1")
    with editing(next(source.rglob("*.pt"))) as content:
        content["args"].openai_gelu, content["args"].bias_gelu_fusion = True, False
    assert wb.Checkpoint(source).config.activation == "gelu"


@pytest.mark.parametrize("format", ["megatron", "megatron-core", "workbench"])
def test_tp_must_divide_the_key_value_heads(golden, tmp_path, format):
    with pytest.raises(wb.WorkbenchError, match="kv_heads=2 key-value heads cannot split across tp=4"):
        wb.convert(golden / "llama-0.19/tp1pp1", tmp_path, format, tp=4)


def test_the_default_format_follows_the_source(shared, tmp_path):
    sources = {kind: saved(tmp_path / kind, kind=kind)[1] for kind in ("gpt", "bert")}
    sources["older"] = shared / "megatron-checkpoints/gpt/tp2pp2"
    results = {name: quiet_convert(source, tmp_path / f"{name}-out") for name, source in sources.items()}
    found = {name: (result.format, result.source.megatron_names) for name, result in results.items()}
    assert found == {"gpt": ("megatron-core", "local"), "bert": ("megatron", "nested"), "older": ("megatron", "nested")}
    assert "--no-bias-gelu-fusion" in repr(results["gpt"]) and "--no-bias-gelu-fusion" in results["gpt"]._repr_html_()
    assert "load no weights" in repr(results["older"])


def test_a_pickle_inside_a_distcp_file_runs_no_code(copy_of, tmp_path, monkeypatch):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    in_arguments = copy_of("qwen-0.19/torch_dist") / "iter_0000010"
    places = load_records(in_arguments / ".metadata").state["storage_data"]
    (where,) = [record.state for index, record in places.items() if index.state["fqn"].startswith("common_state")]
    with (in_arguments / where["relative_path"]).open("r+b") as stream:
        stream.seek(where["offset"])
        stream.write(pickle.dumps(Touch(), 2))
    monkeypatch.setattr(write.DistributedWriter, "_block", lambda *_: Touch())
    in_tensors = wb.convert(saved(tmp_path / "ours")[1], tmp_path / "out")
    for source in (in_arguments, in_tensors):
        with pytest.raises(wb.WorkbenchError, match=r"io\.open"):
            wb.load_model(source)
    assert not (tmp_path / "touched").exists()
