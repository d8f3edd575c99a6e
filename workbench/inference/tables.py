"""Results that are a few tables: computed in resumable steps, saved as Parquet, and opened without a model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from workbench import launch, store
from workbench.errors import Damaged

VERSION = 1
Frames = dict[str, pd.DataFrame]


def _write(folder: Path, frames: Frames) -> None:
    for name, frame in frames.items():
        frame.to_parquet(folder / f"{name}.parquet", index=False, compression="zstd", write_page_checksum=True)


def _read(files: list[Path]) -> Frames:
    frames = {}
    for file in files:
        try:
            frames[file.stem] = pd.read_parquet(file, page_checksum_verification=True)
        except (OSError, ValueError, NotImplementedError) as error:
            raise Damaged(f"{file} cannot be read ({error}); compute it again, with overwrite=True.") from None
    return frames


@dataclass(frozen=True, eq=False)
class Tables:
    """``facts`` are JSON values. ``origin`` says in words what the result was made from."""

    kind: str
    frames: Frames
    facts: dict[str, Any]
    origin: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, path: store.StrPath, kind: str) -> Tables:
        folder = store.open_folder(path, kind, VERSION)
        return cls(kind, _read([folder.path / name for name in folder.files]), folder.summary, folder.origin)

    @property
    def fingerprint(self) -> str:
        return store.fingerprint(
            self.facts, *(frame.to_csv(index=False).encode() for _, frame in sorted(self.frames.items()))
        )

    def save(self, out: store.StrPath, overwrite: bool) -> Path:
        """A folder that already holds these numbers is left as it is."""
        root, content = store.as_path("out", out), self.fingerprint
        store.check_not_in_megatron_directory(root)
        if store.kind_of(root) == self.kind and (root / store.MANIFEST).exists():
            with suppress(Damaged):  # The build below repairs it.
                if Tables.open(root, self.kind).fingerprint == content:
                    return root
        plan = store.Plan(self.kind, VERSION, {}, {"the content": content})
        with store.build(root, plan, overwrite=overwrite) as job:
            if job.needed:
                self.publish(job)
        return root

    def publish(self, job: store.Build) -> None:
        _write(job.path, self.frames)
        job.finish(lambda: self.facts, self.origin)


@dataclass(frozen=True)
class Work:
    """``step(index)`` gives some rows of each table, and ``finish`` makes the result from all of them."""

    kind: str
    description: str
    count: int
    step: Callable[[int], Frames]
    finish: Callable[[Frames], Tables]
    identity: Callable[[], tuple[dict[str, Any], dict[str, Any]]]  # The parameters and inputs that decide the result.

    def _joined(self, parts: list[Frames]) -> Tables:
        return self.finish({name: pd.concat([part[name] for part in parts], ignore_index=True) for name in parts[0]})

    def _write_step(self, index: int, folder: Path) -> None:
        _write(folder, self.step(index))

    def run(self, out: store.StrPath | None, overwrite: bool) -> Tables:
        """With ``out``, each step is stored as it ends, and a finished result is opened and not computed again."""
        if out is None:
            parts = []
            with launch.progress(self.count, self.description, "step") as bar:
                for index in range(self.count):
                    parts.append(self.step(index))
                    bar.update()
            return self._joined(parts)
        store.check_not_in_megatron_directory(root := store.as_path("out", out))
        with store.build(root, store.Plan(self.kind, VERSION, *self.identity()), overwrite=overwrite) as job:
            if job.needed:
                prefix = f"of-{self.count}"  # Steps of another size, from another release, are not mixed in.
                options: dict[str, Any] = {"workers": 1, "description": self.description, "prefix": prefix}
                launch.run_shards(job, self.count, lambda _: self._write_step, **options)
                folders = (job.step_path(launch.shard_name(index, prefix)) for index in range(self.count))
                self._joined([_read(sorted(folder.glob("*.parquet"))) for folder in folders]).publish(job)
        return Tables.open(root, self.kind)
