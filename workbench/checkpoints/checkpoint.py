"""Looking into a checkpoint of any format, without loading its weights."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench import store
from workbench.checkpoints.comparison import Verification, compare_tensor
from workbench.checkpoints.formats import open_checkpoint
from workbench.checkpoints.loading import with_vocabulary
from workbench.checkpoints.megatron import usage
from workbench.checkpoints.source import HasSource, Source
from workbench.errors import InvalidValue
from workbench.store import StrPath

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

_MAIN_MODEL_SETTINGS = ("kind", "layers", "hidden", "heads", "vocab_size", "max_positions", "chunk_length")
_MAIN_TRAINING_SETTINGS = ("train_steps", "global_batch_size", "seq_length", "seed", "lr")


class SavedLayout(NamedTuple):
    """The parallel sizes of the job that wrote a checkpoint. It equals a ``Layout`` of the same sizes."""

    tp: int = 1
    pp: int = 1
    dp: int = 1


def _part(name: str) -> str:
    """Return the part of the model that a weight belongs to, such as "embedding", "query layer 3" or "head"."""
    tower = name.partition(".")[0]
    prefix = f"{tower} " if tower in ("query", "context", "shared") else ""
    if layer := re.search(r"(?:^|\.)(?:layers?|h)\.(\d+)\.", name):
        return f"{prefix}layer {layer[1]}"
    return prefix + ("embedding" if re.search("embedding|words|log_weights", name) else "head")


class Checkpoint(HasSource):
    """A description of a checkpoint. It loads no weights, and can be passed wherever the checkpoint's path can.

    Args:
        source: A checkpoint of any format, a run (for its last checkpoint) or a hub name.
        true_vocab_size: The number of tokens without padding, which a Megatron checkpoint does not record. With it,
            ``diff`` leaves out the padding rows.
    """

    def __init__(self, source: StrPath | Source, *, true_vocab_size: int | None = None) -> None:
        self.source = opened = open_checkpoint(source)
        self.path, self.format, self.config = opened.path, opened.format, with_vocabulary(opened, true_vocab_size)
        self.layout = SavedLayout(*(opened.info.layout.get(name, 1) for name in SavedLayout._fields))
        self.iteration = opened.info.step
        self.counters = dict(opened.info.counters)
        self.args = dict(opened.info.megatron)  # Megatron's arguments, if it came from there.
        # For a Megatron checkpoint: the versions that load it, and the flags that they need besides --load.
        self.megatron_versions, self.megatron_flags = usage.versions(opened), usage.flags(opened)
        self.dtype = opened.dtype()
        self.num_parameters = sum(math.prod(spec.shape) for spec in opened.specs.values())
        self.resumable = opened.info.state is not None  # Otherwise training can only start anew from its weights.
        self.verification: Verification | None = None  # Set by convert(verify=True).

    def summary(self) -> pd.DataFrame:
        """What the checkpoint is, what it was made from, and the main settings of its model and its training."""
        source = self.source
        facts = {"format": self.format, "parameters": self.num_parameters, "step": self.iteration}
        facts |= {"dtype": str(self.dtype).removeprefix("torch."), **self.layout._asdict()}
        if store.is_result(source.root) and not source.is_adapted:
            origin = store.describe(store.open_folder(source.root))
        else:
            origin = store.flatten(source.cite("source"))
        model = {f"model.{name}": getattr(self.config, name) for name in _MAIN_MODEL_SETTINGS}
        training = (source.info.state or {}).get("train_config", {})
        rows = facts | origin | model | {name: training.get(name) for name in _MAIN_TRAINING_SETTINGS}
        return store.summary_table(rows | facts)  # A conversion's settings say "None" for a dtype that it kept.

    @property
    def tensors(self) -> pd.DataFrame:
        """A table with a row for each whole weight. ``split_axis`` is the axis that tensor parallelism cuts."""
        import pandas as pd

        source = self.source
        rows = [
            (name, spec.shape, str(source.dtype(name)).removeprefix("torch."), spec.split, math.prod(spec.shape))
            for name, spec in source.specs.items()
        ]
        table = pd.DataFrame(rows, columns=["name", "shape", "dtype", "split_axis", "parameters"])
        return table.astype({"split_axis": "Int64"})

    @property
    def shards(self) -> pd.DataFrame:
        """The share of each part of the model (columns) that each file (rows) holds. Copies count in every file."""
        import pandas as pd

        totals: dict[str, int] = {}
        for name, spec in self.source.specs.items():
            totals[_part(name)] = totals.get(_part(name), 0) + math.prod(spec.shape)
        shares = {}
        for file, held in self.source.files.items():
            row = shares[file.parent.name if file.suffix == ".pt" else file.name] = dict.fromkeys(totals, 0.0)
            for name in held.keys() & self.source.specs.keys():
                row[_part(name)] += held[name]
        return (pd.DataFrame.from_dict(shares, orient="index") / pd.Series(totals)).rename_axis("file")

    def tensor(self, name: str) -> Tensor:
        """Return a copy of the whole tensor ``name``. The table ``tensors`` lists the names."""
        return self.source.read(name)

    def problems(self) -> list[str]:
        """List the replicas that differ between ranks, the unexpected tensors and the missing weights."""
        source = self.source
        return [
            *source.disagreements,
            *(f"{name} has no place in the model" for name in source.unexpected),
            *(f"{name} is not stored" for name in source.fresh),
        ]

    def diff(self, other: StrPath | Source) -> pd.DataFrame:
        """Compare with the checkpoint ``other``, which may have any format and layout. Vocabulary padding is left out.

        The table has a row for each weight of either checkpoint, with its ``status`` and its ``max_difference``.
        """
        import pandas as pd

        theirs = other if isinstance(other, Checkpoint) else Checkpoint(other)
        here, there = self.source, theirs.source
        tokens = min(config.vocab_size or config.vocab_rows for config in (self.config, theirs.config))
        rows = [(name, *compare_tensor(here, there, name, tokens)) for name in {**here.specs, **there.specs}]
        return pd.DataFrame(rows, columns=["name", "status", "max_difference"])

    def plot(self, ax: Any = None) -> Any:
        """Draw which file holds which part of the model, on the matplotlib axes ``ax`` or on new ones."""
        from workbench.views.checkpoint import plot_shards

        return plot_shards(self, ax)

    def __fspath__(self) -> str:
        if self.source.is_adapted:
            raise InvalidValue(
                f"This {self.config.kind} was adapted from {self.path}, and has no folder of its own; give its "
                ".source, or save it with wb.convert."
            )
        return str(self.path)

    def __repr__(self) -> str:
        return (
            f"Checkpoint(format={self.format!r}, kind={self.config.kind!r}, parameters={self.num_parameters:_}, "
            f"tp={self.layout.tp}, pp={self.layout.pp}, iteration={self.iteration}, "
            f"{'resumable' if self.resumable else 'weights only'})"
        ) + (f"\nLoads in {self.megatron_versions}.\nFlags: {self.megatron_flags}" if self.megatron_versions else "")

    def _repr_html_(self) -> str:
        from workbench.views.checkpoint import summary_html

        return summary_html(self)
