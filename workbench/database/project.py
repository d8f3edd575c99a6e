"""A Retro folder's own manifest, which says where its finished stages are, and opening those stages.

A stage's folder is named after everything that decides its content. So a rebuild with other settings works beside the
old stages, reuses those that it shares, and takes effect in one step, when this manifest is replaced.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from workbench import store
from workbench.database.chunk_table import ChunkTable
from workbench.database.exact import index_name
from workbench.database.restriction import Restriction
from workbench.errors import Conflict, Damaged, NotFound, WorkbenchError
from workbench.retrieval import Embeddings
from workbench.retrieval.embedders.hub import LOCATION
from workbench.retrieval.indexes import Database, Filter, Found, Index, Queries, stored_index
from workbench.retrieval.own_vectors import NOTE

KIND, INDEX, NEIGHBORS, VERSION = "retro", "retro-index", "retro-neighbors", 1
STAGES = ("chunk", "embed", "index", "query")
SPLITS = ("train", "valid")
_STAGE_FOLDER = re.compile(rf"({'|'.join(STAGES)})-[0-9a-f]{{12}}")


@dataclass(frozen=True)
class Project:
    """``stages`` maps a finished stage to its ``folder``, ``parameters`` and ``inputs``.

    ``defaults`` holds what no stage depends on: ``seq_length`` and the blend's ``weights``. ``replacing`` says that the
    folder still holds the stages of other settings, which are deleted once every stage of these is finished.
    While the index uses no vectors, ``spare`` holds the chunk and embed stages of the last one that did.
    """

    path: Path
    stages: dict[str, dict[str, Any]]
    defaults: dict[str, Any]
    replacing: bool = False
    spare: dict[str, dict[str, Any]] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path) -> Project:
        if not (path / store.MANIFEST).exists() and path.is_dir():
            raise NotFound(
                f"{path} holds no finished Retro stage; repeat the update or neighbors_for that began it, or run "
                "build_retro, starting with the 'chunk' stage."
            )
        folder = store.open_folder(path, KIND, VERSION)
        summary, spare = folder.summary, folder.summary.get("spare", {})
        if not all(_STAGE_FOLDER.fullmatch(each["folder"]) for each in (*summary["stages"].values(), *spare.values())):
            raise Damaged(f"{path / store.MANIFEST} names folders that are no stages; restore it.")
        return cls(path, summary["stages"], summary["defaults"], summary.get("replacing", False), spare, folder.origin)

    @classmethod
    def existing(cls, path: Path, overwrite: bool) -> Project:
        """The stages that are finished so far, which may be none."""
        if (path / store.MANIFEST).exists():
            try:
                if (kind := store.read_manifest(path / store.MANIFEST, VERSION, KIND).kind) != KIND:
                    raise Conflict(f"{path} holds a result of kind {kind!r}; give Retro a folder of its own.")
                return cls.open(path)
            except Damaged:
                if not (overwrite and store.is_result(path)):
                    raise
        return cls(path, {}, {})

    def stage(self, stage: str) -> dict[str, Any]:
        if stage not in self.stages:
            raise NotFound(f"{self.path} has no finished {stage!r} stage; run build_retro on it to finish it.")
        return self.stages[stage]

    def plan(self, stage: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """A stage's parameters and inputs, which are empty if it is not finished."""
        found = self.stages.get(stage, {})
        return found.get("parameters", {}), found.get("inputs", {})

    def folder(self, stage: str, split: str = "") -> Path:
        return self.path / str(self.stage(stage)["folder"]) / split

    def table(self, split: str) -> ChunkTable:
        return ChunkTable(self.folder("chunk", split))

    def vectors(self, split: str) -> Any:
        """The split's embeddings as a memory map, or None if the index uses no vectors."""
        return Embeddings(self.folder("embed", split)).vectors if "embed" in self.stages else None

    def neighbors(self, split: str) -> store.Folder:
        return store.open_folder(self.folder("query", split), NEIGHBORS, VERSION)

    @property
    def restriction(self) -> Restriction | None:
        return Restriction(where) if (where := self.plan("query")[0].get("where")) else None

    @property
    def with_vectors(self) -> Project | None:
        """The chunk and embed stages that hold this folder's vectors, if it has any."""
        stages = {name: self.stages[name] for name in STAGES[:2]} if "embed" in self.stages else self.spare
        return Project(self.path, stages, self.defaults) if stages else None

    def database(self) -> Database:
        """What the index searches."""
        table = self.table("train")
        return Database(table, self.vectors("train"), table, chunks_ask=True)

    def stored_index(self, rows: int) -> Index:
        return stored_index(self.stage("index")["parameters"]["index"], rows)

    def results(self, stage: str) -> list[Path]:
        return [self.folder(stage, split) for split in (("",) if stage == "index" else SPLITS)]

    def write(self) -> None:
        parts = [folder.relative_to(self.path).as_posix() for stage in self.stages for folder in self.results(stage)]
        summary: dict[str, Any] = {"stages": self.stages, "defaults": self.defaults, "parts": parts}
        summary |= {name: value for name, value in (("replacing", self.replacing), ("spare", self.spare)) if value}
        store.Folder(self.path, KIND, VERSION, {}, {}, summary, {}, self.origin).write()

    def content(self, stage: str) -> list[str] | None:
        """The fingerprints of the stage's results, or ``None`` if one is not whole."""
        with suppress(WorkbenchError):
            return [store.open_folder(folder).fingerprint for folder in self.results(stage)]
        return None

    def remove_unused(self) -> None:
        used = {stage["folder"] for stage in (*self.stages.values(), *self.spare.values())}
        for folder in self.path.iterdir():
            if is_stage_folder(folder) and folder.name not in used:
                remove_stage(folder)


class Searcher:
    """A loaded index that returns only chunks with text, that ``where`` allows, and not of the query's own group.

    ``asking`` is the table whose chunks are the queries, if they are not typed text. ``first`` leaves the earlier rows
    out of an exact search.
    """

    def __init__(
        self, index: Index, project: Project, device: str = "cpu", asking: ChunkTable | None = None, first: int = 0
    ) -> None:
        self.index, self._chunks, self._asking, self._first = index, project.table("train"), asking, first
        folder, vectors = project.folder("index"), project.vectors("train")
        vectors = vectors[first:] if first else vectors
        database = Database(self._chunks, vectors, self._chunks, chunks_ask=asking is not None)
        self._search = index.open(database, folder, store.open_folder(folder, INDEX, VERSION).summary, device)
        self._where = where.compile(self._chunks, asking) if (where := project.restriction) else None

    def __call__(self, queries: Queries, k: int, asked: Any = None) -> Found:
        """``asked`` has the queries' rows in ``asking``."""
        groups = None if self._asking is None else self._asking.groups(asked)

        def allowed(numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
            mask = self._chunks.has_text(rows := rows + self._first)
            if groups is not None:
                mask = mask & (self._chunks.groups(rows) != groups[numbers, None])
            return mask & self._where(None if groups is None else asked[numbers], rows) if self._where else mask

        is_database = self._asking is not None and self._asking.fingerprint == self._chunks.fingerprint
        own = np.maximum(self._chunks.document_spans(asked) - self._first, 0) if is_database else None
        scores, ids = self._search(queries, k, Filter(allowed, own))
        return scores, np.where(ids >= 0, ids + self._first, -1)


def is_stage_folder(folder: Path) -> bool:
    return bool(_STAGE_FOLDER.fullmatch(folder.name))


def remove_stage(folder: Path) -> None:
    """Delete a stage's results. Links and their targets stay, because another Retro folder may read them."""
    for result in (*(folder / name for name in (*map(index_name, SPLITS), *SPLITS)), folder):
        if result.is_dir() and not (folder.is_symlink() or result.is_symlink()):
            for note in (NOTE, LOCATION):
                (result / note).unlink(missing_ok=True)
            store.remove(result)
