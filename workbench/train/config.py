"""The settings of a training run."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from workbench.errors import InvalidValue, check_bool, check_choice, check_float, check_int, refuse_unknown_settings

USUAL_LR, GATE_LR = 1e-3, 0.1
# These change how a run is computed or recorded, not what it computes, so they may differ when it resumes.
_FREE = (
    *("micro_batch_size", "precision", "activation_checkpointing", "compile", "loader_workers"),
    *("log_every", "val_every", "val_samples", "save_every", "save_checkpoints", "keep_checkpoints"),
)


@refuse_unknown_settings
@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """How to train. A step is one optimizer update from ``global_batch_size`` samples, on any layout.

    Args:
        train_steps: The number of updates.
        global_batch_size: Samples for each update, over all ranks.
        micro_batch_size: Samples for each pass on one device. A smaller size means more gradient accumulation. By
            default it is as large as the layout allows.
        seq_length: Tokens in a sample. By default that of the Retro data, or else 128 or the model's limit if lower.
        seed: Decides the initial weights, the order of the data, masking and dropout.
        lr: The peak learning rate. By default 1e-3. For a retrofit of the "shared" form it is 0.1, or 5e-5 if its
            base is not frozen.
        min_lr: The learning rate at the end.
        warmup_steps: The rate rises linearly over this many steps.
        schedule: After warm-up, "linear" or "cosine" decay to ``min_lr``, or "constant".
        weight_decay: AdamW's weight decay. It does not apply to biases and norms.
        adam_beta1: The decay of Adam's first moment.
        adam_beta2: The decay of Adam's second moment.
        adam_epsilon: What Adam adds to its denominator.
        grad_clip: The largest global norm of the gradients. 0 turns clipping off.
        mlm_prob: The share of tokens that a masked LM predicts.
        whole_word_masking: Mask all the tokens of a word together.
        freeze_base: In a retrofitted GPT, train only the weights that Retro adds. By default this is on for
            the "shared" form, and off for the others.
        precision: "fp32", or mixed precision with "bf16" or "fp16". Weights and moments stay in fp32. "auto" is bf16
            on an accelerator that has it, and otherwise fp32. A run that continues keeps its precision.
        activation_checkpointing: Recompute each layer in the backward pass, which saves memory and costs time.
        compile: Run the layers through ``torch.compile``.
        loader_workers: Processes that prepare batches, for each rank. By default 2 on a GPU and 0 on a CPU.
        log_every: Steps between rows of ``run.metrics``.
        val_every: Steps between validations. The last step is validated too. 0 turns validation off.
        val_samples: Validate on a fixed random subset of this size. By default on every sample.
        save_every: Steps between checkpoints. The last step and a new best are saved too; 0 saves only those.
        save_checkpoints: False saves nothing, so the run cannot be continued.
        keep_checkpoints: How many of the newest are kept, besides the best. By default the run's last value, or 2.

    >>> TrainConfig(train_steps=100, warmup_steps=10).replace(lr=1e-2).learning_rate(5)
    0.005
    """

    train_steps: int = 1000
    global_batch_size: int = 8
    micro_batch_size: int | None = None
    seq_length: int | None = None
    seed: int = 0
    lr: float | None = None
    min_lr: float = 0.0
    warmup_steps: int = 0
    schedule: str = "linear"
    weight_decay: float = 0.01
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    grad_clip: float = 1.0
    mlm_prob: float = 0.15
    whole_word_masking: bool = False
    freeze_base: bool | None = None
    precision: str = "auto"
    activation_checkpointing: bool = False
    compile: bool = False
    loader_workers: int | None = None
    log_every: int = 10
    val_every: int = 500
    val_samples: int | None = None
    save_every: int = 500
    save_checkpoints: bool = True
    keep_checkpoints: int | None = None

    def __post_init__(self) -> None:
        def check(checker: Any, names: str, *limits: Any, optional: bool = False) -> None:
            for name in names.split():
                if not (optional and getattr(self, name) is None):
                    object.__setattr__(self, name, checker(name, getattr(self, name), *limits))

        check(check_int, "train_steps global_batch_size log_every")
        check(check_int, "seed warmup_steps val_every save_every", 0)
        check(check_int, "micro_batch_size seq_length val_samples keep_checkpoints", optional=True)
        check(check_int, "loader_workers", 0, optional=True)
        check(check_float, "weight_decay grad_clip")
        check(check_float, "lr", optional=True)
        check(check_float, "min_lr", 0.0, math.inf if self.lr is None else self.lr)
        check(check_float, "adam_beta1 adam_beta2", 0.0, 0.999999)
        check(check_float, "adam_epsilon", 1e-30)
        check(check_float, "mlm_prob", 0.0, 1.0)
        check(check_bool, "whole_word_masking activation_checkpointing compile save_checkpoints")
        check(check_bool, "freeze_base", optional=True)
        check(check_choice, "schedule", ("linear", "cosine", "constant"))
        check(check_choice, "precision", ("auto", "fp32", "bf16", "fp16"))
        if self.micro_batch_size and self.global_batch_size % self.micro_batch_size:
            raise InvalidValue(
                f"global_batch_size={self.global_batch_size} is not a multiple of "
                f"micro_batch_size={self.micro_batch_size}; change either."
            )

    def replace(self, **changes: Any) -> TrainConfig:
        """A copy in which the settings named in ``changes`` have new values."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        changed = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        return f"TrainConfig({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def learning_rate(self, step: int) -> float:
        """The learning rate at ``step``, counted from 1. The decay reaches ``min_lr`` just after the last step."""
        peak = USUAL_LR if self.lr is None else self.lr
        if step <= self.warmup_steps:
            return peak * step / self.warmup_steps
        if self.schedule == "constant":
            return peak
        done = (step - 1 - self.warmup_steps) / max(self.train_steps - self.warmup_steps, 1)
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (peak - self.min_lr) * left


def fixed_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings that may not change when a run is resumed. With a constant rate, ``train_steps`` may."""
    free = (*_FREE, "train_steps") if config.schedule == "constant" else _FREE
    return {name: value for name, value in dataclasses.asdict(config).items() if name not in free}
