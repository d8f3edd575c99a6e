import json
import warnings
from contextlib import contextmanager

import numpy as np
import torch
import transformers

from tests.models.tiny import tiny_model
from workbench.checkpoints import CheckpointInfo, convert, save_sharded
from workbench.checkpoints.pickles import StandIn, load_torch_file

TOLERANCE = 5e-5


def quiet_convert(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return convert(*arguments, **options)


def saved(out, **settings):
    """A tiny model with scrambled weights, and the checkpoint of it."""
    model = tiny_model(**settings)
    return model, save_sharded(out, model.weights(), CheckpointInfo(model.config))


def expected(family):
    return {name: torch.from_numpy(values) for name, values in np.load(family / "expected.npz").items()}


@torch.no_grad()
def error_against_megatron(model, family):
    """The largest difference from what Megatron computed, at positions that are not padding."""
    want = expected(family)
    if "query_ids" in want:
        errors = [
            getattr(model, f"embed_{side}")(want[f"{side}_ids"], want[f"{side}_mask"]) - want[f"{side}_embeddings"]
            for side in ("query", "context")
        ]
    else:
        extra = {"neighbor_tokens": want["neighbor_ids"]} if "neighbor_ids" in want else {}
        output = model(want["input_ids"], want.get("attention_mask"), want.get("token_type_ids"), **extra)
        real = want.get("attention_mask", torch.ones_like(want["input_ids"])).bool()
        errors = [(output.logits[..., : want["vocab_size"]] - want["logits"])[real]]
        if "binary_logits" in want:
            errors.append(output.binary_logits - want["binary_logits"])
    return float(torch.cat([error.flatten() for error in errors]).abs().max())


def rank_files(root):
    """Relative path -> content, of each rank's file."""
    return {str(file.relative_to(root)): load_torch_file(file) for file in sorted(root.rglob("model_optim_rng.pt"))}


def leaves(nested, path=()):
    """Path through the nested dicts -> tensor."""
    if not isinstance(nested, dict):
        return {path: nested}
    return {key: leaf for name, value in nested.items() for key, leaf in leaves(value, (*path, name)).items()}


@contextmanager
def editing(file):
    """Change what one of Megatron's files holds."""
    content = load_torch_file(file)
    yield content
    for name, value in list(getattr(content.get("args"), "__dict__", {}).items()):
        if isinstance(value, StandIn):
            delattr(content["args"], name)
    for name in ("rng_state", "rerun_state_machine"):
        content.pop(name, None)
    torch.save(content, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def reloaded(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    return model.requires_grad_(False)


def edit_settings(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **settings}))
