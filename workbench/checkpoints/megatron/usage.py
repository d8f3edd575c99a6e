"""Which versions of Megatron load a checkpoint, and with which flags."""

from workbench.checkpoints.source import Source


def versions(source: Source) -> str | None:
    if source.megatron_names is None or source.is_adapted:
        return None
    if source.megatron_names == "nested":
        return "Megatron-LM up to Core 0.17. Later versions report success and load no weights"
    return "Megatron Core (tested with 0.19)"


def flags(source: Source) -> str:
    """Return the flags that load the weights. ``--use-checkpoint-args`` restores the sizes, but none of these."""
    if versions(source) is None:
        return ""
    config, layout, nested = source.config, source.info.layout, source.megatron_names == "nested"
    per_rank, weights_only = source.format == "megatron", not source.has_optimizer
    half = {"torch.bfloat16": "--bf16", "torch.float16": "--fp16"}.get(str(source.dtype()))
    legacy = nested and source.info.megatron.get("use_legacy_models")
    openai = nested and source.info.megatron.get("openai_gelu")
    needed = {
        "--use-checkpoint-args": True,
        "--no-load-optim --no-load-rng": weights_only,
        "--use-legacy-models": legacy,
        f"--transformer-impl {source.megatron_names}": per_rank and not nested,
        f"--tensor-model-parallel-size {layout['tp']} --pipeline-model-parallel-size {layout['pp']}": per_rank,
        f"{half}": half,
        f"--norm-epsilon {config.norm_eps!r}": config.norm_eps != 1e-5,
        "--qk-layernorm": config.qk_norm,
        "--use-rope-scaling": config.rope_scaling,
        f"--window-size {(config.sliding_window or 0) - 1},0": config.sliding_window,
        "--openai-gelu": openai,
        "--no-bias-gelu-fusion": config.activation == "gelu" and config.bias,
    }
    return " ".join(flag for flag, wanted in needed.items() if wanted)
