"""The settings that a run takes from its model and its device, if the user has left them out."""

from workbench.checkpoints import Source
from workbench.launch.devices import has_bf16
from workbench.models import ModelConfig
from workbench.train.config import GATE_LR, USUAL_LR, TrainConfig

_UNFROZEN_BASE_LR = 5e-5


def with_defaults(config: TrainConfig, model: ModelConfig, start: Source | None) -> TrainConfig:
    """Fill in ``freeze_base`` and ``lr``. ``start`` holds the weights that the run starts from, if they are trained."""
    frozen, lr = config.freeze_base, USUAL_LR
    if model.shares_attention and start is not None:
        earlier = (start.info.state or {}).get("train_config", {})
        frozen = earlier.get("freeze_base", True) if frozen is None else frozen
        lr = GATE_LR if frozen else _UNFROZEN_BASE_LR
        lr = earlier["lr"] if earlier.get("freeze_base") == frozen else lr
    return config.replace(freeze_base=bool(frozen), lr=lr if config.lr is None else config.lr)


def automatic_precision(device: str, earlier: str | None = None) -> str:
    """The precision for "auto". ``earlier`` is that of the run so far, which is kept if the device has it."""
    if earlier is None or earlier == "bf16":
        return "bf16" if has_bf16(device) else "fp32"
    return earlier
