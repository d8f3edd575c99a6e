"""A Retro folder's own manifest, which says where its finished stages lie.

A stage's folder is named after everything that decides its content. So a rebuild with other settings works beside the
old stages, reuses those that it shares, and takes effect in one step, when this manifest is replaced.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench import store
from workbench.errors import Conflict, Damaged, NotFound

KIND, VERSION = "retro", 1
STAGES = ("chunk", "embed", "index", "query")
SPLITS = ("train", "valid")
_STAGE_FOLDER = re.compile(rf"({'|'.join(STAGES)})-[0-9a-f]{{12}}")


@dataclass(frozen=True)
class Project:
    """``stages`` maps a finished stage to its ``folder``, ``parameters`` and ``inputs``.

    ``defaults`` holds what no stage depends on: ``seq_length`` and the blend's ``weights``.
    """

    path: Path
    stages: dict[str, dict[str, Any]]
    defaults: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Project:
        if not (path / store.MANIFEST).exists() and path.is_dir():
            raise NotFound(f"{path} holds no finished Retro stage; run build_retro, starting with the 'chunk' stage.")
        summary = store.open_folder(path, KIND, VERSION).summary
        if not all(_STAGE_FOLDER.fullmatch(stage["folder"]) for stage in summary["stages"].values()):
            raise Damaged(f"{path / store.MANIFEST} names folders that are no stages; restore it.")
        return cls(path, summary["stages"], summary["defaults"])

    @classmethod
    def existing(cls, path: Path, overwrite: bool) -> Project:
        """What is there so far, which may be nothing."""
        if (path / store.MANIFEST).exists():
            try:
                if (kind := store.read_manifest(path / store.MANIFEST, VERSION, KIND).kind) != KIND:
                    raise Conflict(f"{path} holds a result of kind {kind!r}; give Retro a folder of its own.")
                return cls.open(path)
            except Damaged:
                if not (overwrite and store.is_result(path)):
                    raise
        return cls(path, {}, {})

    def folder(self, stage: str, split: str = "") -> Path:
        if stage not in self.stages:
            raise NotFound(f"{self.path} has no finished {stage!r} stage; run build_retro on it to finish it.")
        return self.path / str(self.stages[stage]["folder"]) / split

    def results(self, stage: str) -> list[Path]:
        return [self.folder(stage, split) for split in (("",) if stage == "index" else SPLITS)]

    def write(self) -> None:
        parts = [folder.relative_to(self.path).as_posix() for stage in self.stages for folder in self.results(stage)]
        summary = {"stages": self.stages, "defaults": self.defaults, "parts": parts}
        store.Folder(self.path, KIND, VERSION, {}, {}, summary, {}).write()

    def remove_unused(self, keep: set[str]) -> None:
        keep = keep | {stage["folder"] for stage in self.stages.values()}
        for folder in self.path.iterdir():
            if _STAGE_FOLDER.fullmatch(folder.name) and folder.name not in keep:
                for split in SPLITS:
                    store.remove(folder / split)
                with suppress(OSError):
                    store.remove(folder)
