"""Megatron Core itself loads what we write, with no flags about the model except those that the result prints."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.checkpoints.helpers import TOLERANCE, quiet_convert
from tests.models.tiny import LLAMA, tiny_model, tokens
from workbench.checkpoints import CheckpointInfo, save_sharded

pytestmark = pytest.mark.slow

ON_A_CPU = (
    "--transformer-impl local --use-cpu-initialization --no-persist-layer-norm --no-rope-fusion "
    "--no-masked-softmax-fusion --no-gradient-accumulation-fusion --micro-batch-size 1 --no-one-logger "
    "--tokenizer-type NullTokenizer --vocab-size 37 --dist-ckpt-strictness raise_all"
)


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    """``megatron(checkpoint, flags)`` gives the exit status, the output, and what Megatron computed."""
    package = tmp_path_factory.mktemp("megatron")
    install = ["install", "--quiet", "--no-deps", "--ignore-requires-python", "--target", package]
    subprocess.run([sys.executable, "-m", "pip", *install, "megatron-core==0.19.0"], check=True)
    torch.save(tokens(2, 20), package / "ids.pt")

    def run(checkpoint, flags, ranks=1):
        out = checkpoint.path.parent / "logits.pt"
        command = [sys.executable, Path(__file__).with_name("run_megatron.py"), package / "ids.pt", out]
        command += ["--load", checkpoint.path, *ON_A_CPU.split(), *flags.split()]
        shared = {"PYTHONPATH": str(package), "WORLD_SIZE": str(ranks), "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
        shared["GLOO_SOCKET_IFNAME"] = "lo"
        logs = [out.with_name(f"rank-{rank}.log") for rank in range(ranks)]
        workers = []
        for rank, log in enumerate(logs):
            with log.open("w") as stream:
                environment = os.environ | shared | {"RANK": str(rank)}
                workers.append(subprocess.Popen(command, env=environment, stdout=stream, stderr=stream))
        try:
            failed = any(worker.wait(300) for worker in workers)
        finally:
            for worker in workers:
                worker.kill()
        return logs[0].read_text()[-3000:] if failed else torch.load(out)

    return run


def written(folder, settings, step, *arguments):
    model = tiny_model(**settings)
    source = save_sharded(folder / "source", model.weights(), CheckpointInfo(model.config, step))
    return model, quiet_convert(source, folder / "out", *arguments)


QWEN3 = LLAMA | {"qk_norm": True, "qkv_bias": True, "head_size": 6, "norm_eps": 0.01, "tie_embeddings": True}


@pytest.mark.parametrize(
    ("settings", "step", "arguments", "ranks"),
    [
        pytest.param({}, 0, (), 1, id="a GPT, by default"),
        pytest.param(LLAMA | {"rope_scaling": "llama3", "head_size": 16}, 7, (None, 2, 2), 1, id="a Llama 3"),
        pytest.param(QWEN3, 7, ("megatron-core",), 2, id="whole tensors onto two ranks"),
        pytest.param(LLAMA | {"sliding_window": 22}, 7, ("megatron", 2), 2, id="a file for each rank"),
    ],
)
def test_megatron_loads_it_strictly_and_gives_our_logits(megatron, tmp_path, settings, step, arguments, ranks):
    model, result = written(tmp_path, settings, step, *arguments)
    found = megatron(result, f"{result.megatron_flags} --tensor-model-parallel-size {ranks}", ranks)
    assert isinstance(found, dict), found
    assert found["iteration"] == step
    assert (found["logits"][..., :37] - model(tokens(2, 20)).logits).abs().max() < TOLERANCE


def test_the_older_form_does_not_load_and_says_so(megatron, tmp_path):
    _, result = written(tmp_path, {}, 7, "megatron")
    assert "up to Core 0.17" in repr(result)
    flags = f"{result.megatron_flags} --no-use-tokenizer-model-from-checkpoint-args"
    assert "The strict load failed" in megatron(result, flags)
