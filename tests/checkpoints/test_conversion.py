import argparse
import errno
import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.checkpoints.helpers import TOLERANCE, editing, error_against_megatron, quiet_convert, saved, snapshot
from workbench.checkpoints import Checkpoint, convert, files, load_model
from workbench.checkpoints.formats import FORMATS
from workbench.cli import convert as command
from workbench.errors import Conflict, Damaged, NotFound, WorkbenchError

RETRO = {"kind": "retro", "positions": "learned", "encoder_norm": False, "layers": 6, "retro_layers": (6,)}


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"heads": 6, "hidden": 24}, {"tp": 4}, "6 heads cannot split across tp=4"),
        ({"heads": 6, "hidden": 24}, {"tp": 4, "format": "workbench"}, "6 heads cannot split across tp=4"),
        ({"ffn_hidden": 22}, {"tp": 4}, "22 feed-forward units"),
        ({"layers": 3}, {"pp": 2}, "3 layers cannot split across pp=2"),
        ({}, {"pp": 3, "format": "workbench"}, "pp=3"),
        ({}, {"tp": 0}, "tp=0"),
        ({}, {"format": "onnx"}, "'onnx' is not known"),
        ({}, {"format": "huggingface", "tp": 2}, "no layout"),
        ({}, {"true_vocab_size": 30}, "records a vocabulary of 37"),
        ({"kind": "bert", "positions": "rotary"}, {}, "positions='rotary'"),
        ({"kind": "bert"}, {"format": "megatron-core"}, "'bert' model under Megatron Core's names"),
        ({"activation": "gelu_tanh", "bias": False}, {}, "bias=False"),
        ({"norm_type": "rms"}, {"format": "huggingface"}, "norm_type='rms'"),
        ({"kind": "bert", "kv_heads": 2}, {"format": "huggingface"}, "kv_heads=2"),
        ({"positions": "rotary"}, {"format": "huggingface"}, "positions='rotary'"),
        ({"head_size": 8}, {"format": "huggingface"}, "head_size=8"),
        ({"kind": "bert", "norm": "post"}, {}, "norm='post'"),
        ({"kind": "bert"}, {"core": True}, "Megatron Core's names"),
        ({"kind": "biencoder", "tower": "bag"}, {}, "tower='bag'"),
        ({"kind": "biencoder", "token_types": 2}, {"tp": 2}, "one tensor rank"),
        (RETRO, {"format": "huggingface"}, "kind='retro'"),
        (RETRO, {"pp": 2}, "one stage only"),
        ({**RETRO, "retro_layers": (3, 6)}, {}, r"retro_layers=\(3, 6\)"),
        ({**RETRO, "cross_attention": "copy_ready"}, {}, "copy_ready"),
    ],
)
def test_what_the_target_cannot_hold_is_refused_before_writing(tmp_path, settings, options, message):
    with pytest.raises(WorkbenchError, match=message):
        convert(saved(tmp_path / "source", **settings)[1], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_source_is_never_touched_or_replaced(copy_of, tmp_path):
    source = copy_of("gpt/tp2pp2")
    before = snapshot(source)
    (tmp_path / "link").symlink_to(source)
    for out in (source, tmp_path / "link", source / "inside", tmp_path):
        with pytest.raises(WorkbenchError, match="separate folder"):
            convert(source, out, overwrite=True)
    quiet_convert(source, tmp_path / "out", tp=1, verify=True)
    with pytest.raises(Conflict, match="did not write"):
        convert(tmp_path / "out", source, overwrite=True)
    assert snapshot(source) == before


def test_a_mistyped_source_is_refused(tmp_path):
    for source, message in [(tmp_path / "typo", "does not exist"), (tmp_path, "holds no checkpoint")]:
        with pytest.raises(NotFound, match=message):
            convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_just_beside_the_checkpoint_points_to_it(golden):
    rank = golden / "gpt/tp1pp1/iter_0000010/mp_rank_00"
    for wrong, meant in [(golden / "gpt", "tp1pp1, "), (rank, "0010[?]"), (rank / "model_optim_rng.pt", "0010[?]")]:
        with pytest.raises(NotFound, match=f"Did you mean .*{meant}"):
            Checkpoint(wrong)


@pytest.mark.parametrize(("source", "message"), [(None, "run.best"), (torch.nn.Linear(2, 2), "not a Linear;")])
def test_what_is_no_path_is_named_briefly(source, message):
    with pytest.raises(WorkbenchError, match=message):
        load_model(source)


def test_no_conversion_replaces_trained_weights(tmp_path):
    source, trained = saved(tmp_path / "source")[1], saved(tmp_path / "trained", layers=1)[1]
    before = snapshot(trained)
    with pytest.raises(Conflict, match="no conversion replaces"):
        convert(source, trained, overwrite=True)
    assert snapshot(trained) == before


def test_a_finished_conversion_is_found_and_a_changed_one_named(copy_of, tmp_path):
    source, out = copy_of("gpt/tp1pp1"), tmp_path / "out"
    convert(source, out, tp=4, true_vocab_size=290)
    before = snapshot(out)
    convert(source, out, tp=4, true_vocab_size=290)
    assert snapshot(out) == before
    with pytest.raises(Conflict, match="tp was 4 and is now 2"):
        convert(source, out, tp=2, true_vocab_size=290)
    convert(source, out, tp=2, true_vocab_size=290, overwrite=True)
    assert sorted(folder.name for folder in out.glob("iter_*/*")) == ["mp_rank_00", "mp_rank_01"]
    with editing(next(source.rglob("*.pt"))) as content:
        content["model"]["language_model"]["encoder"]["final_layernorm.bias"] = torch.ones(32)
    with pytest.raises(Conflict, match="the source has changed"):
        convert(source, out, tp=2, true_vocab_size=290)


KILLED_AT_THE_THIRD_SHARD = """
import itertools, os, signal, sys, torch, workbench as wb
save, calls = torch.save, itertools.count()
def dying(*arguments):
    save(*arguments)
    if next(calls) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = dying
wb.convert(*sys.argv[1:], tp=2, pp=2, true_vocab_size=290)
"""


def test_a_killed_conversion_does_not_look_finished_and_resumes(golden, tmp_path):
    source = golden / "gpt/tp1pp1"
    ended = subprocess.run([sys.executable, "-c", KILLED_AT_THE_THIRD_SHARD, source, tmp_path], check=False)
    assert ended.returncode == -signal.SIGKILL
    assert all(name.startswith(".") for name in os.listdir(tmp_path))
    with pytest.raises(Damaged, match="unfinished"):
        load_model(tmp_path)
    first = next(tmp_path.rglob("shard-0/weights")).stat()
    convert(source, tmp_path, tp=2, pp=2, true_vocab_size=290)
    assert next(tmp_path.rglob("mp_rank_00_000/*.pt")).stat().st_mtime_ns == first.st_mtime_ns
    assert error_against_megatron(load_model(tmp_path), source.parent) < TOLERANCE


@pytest.mark.parametrize("format", FORMATS)
def test_a_disk_that_fills_up_is_named(tmp_path, monkeypatch, format):
    def filling(file, data):
        if file.tell() + memoryview(data).nbytes > 10_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data)

    (_, source), write = saved(tmp_path / "source"), files.WeightsFile.write
    with monkeypatch.context() as patch, pytest.raises(WorkbenchError, match="is full"):
        patch.setattr(files.WeightsFile, "write", filling)
        convert(source, tmp_path / "out", format)
    assert convert(source, tmp_path / "out", format, verify=True).verification.tensors == 36


@pytest.mark.parametrize("format", FORMATS)
def test_tensors_larger_than_one_write_arrive_whole(tmp_path, format):
    _, source = saved(tmp_path / "source", vocab_size=9001)
    assert convert(source, tmp_path / "out", format, verify=True, device="auto").verification.tensors == 36


def test_verification_finds_a_changed_value(tmp_path):
    _, source = saved(tmp_path / "source")
    assert convert(source, tmp_path / "out", "huggingface", verify=True).verification.tensors == 36
    with (tmp_path / "out/model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    with pytest.raises(Damaged, match=r"norm\.bias.*differ"):
        convert(source, tmp_path / "out", "huggingface", verify=True)


def test_verification_finds_a_changed_setting(tmp_path):
    _, source = saved(tmp_path / "source")
    file = convert(source, tmp_path / "out", "huggingface").path / "config.json"
    file.write_text(file.read_text().replace('"gelu"', '"relu"'))
    with pytest.raises(Damaged, match="logits"):
        convert(source, tmp_path / "out", "huggingface", verify=True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_conversion_that_fails_verification_replaces_nothing(tmp_path, monkeypatch, format):
    (model, source), out, write = saved(tmp_path / "source"), tmp_path / "out", files.WeightsFile.write
    convert(source, out, format, dtype="float16")
    before, bias = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}, model.norm.bias.numpy()
    with monkeypatch.context() as patch, pytest.raises(Damaged, match=r"norm\.bias.*differ"):
        patch.setattr(files.WeightsFile, "write", lambda file, data: write(file, bytes(data).replace(bias, -bias)))
        convert(source, out, format, verify=True, overwrite=True)
    assert {file: file.read_bytes() for file in before} == before
    assert convert(source, out, format, verify=True, overwrite=True).dtype == torch.float32


def run_command(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.main(parser.parse_args([str(argument) for argument in arguments]))


def test_a_script_for_megatrons_tool_runs(golden, tmp_path, capsys):
    family = golden / "gpt-fp16-adam"
    flags = "--model-type GPT --loader megatron --saver megatron --megatron-path /nowhere --max-queue-size 50 --verify"
    sizes = "--target-tensor-parallel-size 4 --target-pipeline-parallel-size 2 --true-vocab-size 290"
    paths = ["--load-dir", family / "tp2pp1", "--save-dir", tmp_path, "--vocab-file", family / "vocab.json"]
    assert run_command(*flags.split(), *sizes.split(), *paths) == 0
    assert Checkpoint(tmp_path).layout == (4, 2, 1)
    printed = capsys.readouterr()
    assert "optimizer state is left behind" in printed.err and "tensors identical" in printed.out
    for flags, message in [
        ("--model-type BERT", "holds a 'gpt' model"),
        ("--true-vocab-size 280", "gives 290 tokens"),
        ("--saver hf --format megatron", "disagree"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            run_command(*paths, *flags.split())


def test_the_command_gives_remedies_as_flags(golden, tmp_path, capsys):
    paths = ["--load-dir", golden / "gpt/tp1pp1", "--save-dir", tmp_path / "vocab_file"]
    run_command(*paths)
    assert "Pass --true-vocab-size or --vocab-file" in capsys.readouterr().err
    with pytest.raises(Conflict, match=r"/vocab_file holds.*Pass --overwrite to"):
        run_command(*paths, "--tp", 2)


def test_an_unexpected_tensor_is_an_error_or_on_request_a_warning(copy_of, tmp_path, capsys):
    source = copy_of("gpt/tp1pp1")
    with editing(next(source.rglob("*.pt"))) as content:
        content["model"]["language_model"]["encoder"]["layers.1.adapter.weight"] = torch.ones(3)
    with pytest.raises(WorkbenchError, match=r"layers\.1\.adapter\.weight.*--no-checking"):
        convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert run_command("--load-dir", source, "--save-dir", tmp_path / "out", "--no-checking") == 0
    assert "layers.1.adapter.weight" in capsys.readouterr().err
