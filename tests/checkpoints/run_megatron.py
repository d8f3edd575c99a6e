"""Load checkpoints with the real Megatron Core on a CPU, and save its logits. It imports nothing of the workbench.

    python run_megatron.py IDS.pt OUT.pt FLAGS...

FLAGS are Megatron's own. With RANK and WORLD_SIZE set, each process is one tensor-parallel rank.
"""

import os
import sys
import types
import typing
from unittest.mock import MagicMock

import torch


def pretend_the_cpu_is_a_gpu():
    typing.override = getattr(typing, "override", lambda method: method)
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = MagicMock()  # It imports Triton.
    answers = {
        "current_device": "cpu",
        "device_count": 1,
        "get_device_properties": types.SimpleNamespace(major=8, minor=0, name="cpu", total_memory=1 << 34),
        "get_device_capability": (8, 0),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(("synchronize", "set_device", "set_rng_state", "manual_seed", "empty_cache")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if str(keywords.get("device")).startswith("cuda"):
            keywords["device"] = "cpu"
        return function(*arguments, **keywords)


def main(ids, out):
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tensor_parallel import random
    from megatron.training.argument_utils import gpt_config_from_args
    from megatron.training.arguments import parse_and_validate_args
    from megatron.training.checkpointing import load_checkpoint
    from megatron.training.models.gpt import GPTModelBuilder

    args = parse_and_validate_args()
    torch.distributed.init_process_group("gloo", f"file://{out}.group", rank=args.rank, world_size=args.world_size)
    parallel_state.initialize_model_parallel(args.tensor_model_parallel_size)
    random.CudaRNGStatesTracker.fork = lambda *_: torch.no_grad()
    config = gpt_config_from_args(args)
    config.parallel_output = False
    model = GPTModelBuilder(config).build_model(ProcessGroupCollection.use_mpu_process_groups()).eval()
    for weight in model.parameters():
        weight.data.fill_(torch.nan)

    load = model.load_state_dict

    def strictly(state, strict=True):
        """Megatron retries a failed load loosely, and goes on. SystemExit passes through that handler."""
        try:
            return load(state, strict=True)
        except RuntimeError as error:
            raise SystemExit(f"The strict load failed: {error}") from None

    model.load_state_dict = strictly
    iteration, _ = load_checkpoint([model], None, None)
    if unloaded := [name for name, weight in model.named_parameters() if weight.isnan().any()]:
        raise SystemExit(f"Not loaded: {unloaded}")
    tokens = torch.load(ids)
    with torch.no_grad():
        logits = model(tokens, torch.arange(tokens.shape[1]).expand_as(tokens), None)
    if args.rank == 0:
        torch.save({"logits": logits, "iteration": iteration}, out)


if __name__ == "__main__":
    paths, sys.argv[1:] = sys.argv[1:3], sys.argv[3:]
    pretend_the_cpu_is_a_gpu()
    with OnTheCpu():
        main(*paths)
    sys.stdout.flush()
    os._exit(0)  # Megatron leaves threads that would delay the exit.
