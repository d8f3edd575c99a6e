"""New Retro folders from one that exists: with other validation text, or with documents added and removed."""

import itertools
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench import store
from workbench._lazy import is_instance
from workbench.corpus import Blend, Corpus, as_blend
from workbench.corpus.blend import cite_text
from workbench.database.chunking import Chunking, count_chunks, whole_parts
from workbench.database.folder import FolderDatabase
from workbench.database.parts import Part, TablePart
from workbench.database.pipeline import Pipeline
from workbench.database.planning import index_plan
from workbench.database.project import Project, is_stage_folder
from workbench.database.resources import Resources
from workbench.database.search import FolderSearch, Search
from workbench.errors import InvalidValue, OutOfRange, WorkbenchError, check_choice, check_id
from workbench.retrieval.embedders import Embedder
from workbench.retrieval.indexes import Index, as_index
from workbench.retrieval.indexes.own import OWN, OwnIndex

_CONTENT, _VALIDATION = "the database's content", "the validation corpus"


def _check_apart(out: Path, base: Project) -> None:
    """Refuse an ``out`` whose writing or cleaning would touch the database, also through a link."""
    out, stages = out.resolve(), [base.folder(stage).resolve() for stage in base.stages]
    among_stages = any(folder.parent == out and is_stage_folder(folder) for folder in (*stages, base.path.resolve()))
    if out == base.path.resolve() or among_stages or any(map(out.is_relative_to, stages)):
        raise InvalidValue(f"out={str(out)!r} is the database's own folder, or a part of it; choose another.")


def _plan(base: Project, out: Path, inputs: dict[str, str]) -> Project:
    stages = {
        name: {**stage, "folder": f"{name}-{store.fingerprint(name, inputs)[:12]}", "inputs": dict(inputs)}
        for name, stage in base.stages.items()
    }
    return Project(out, stages, base.defaults)


def _holds_other_database(planned: Project, base: Project) -> bool:
    """A database that was built again with the user's own code can have the same settings and other content."""
    for stage in base.stages:
        with suppress(WorkbenchError):
            if len({store.open_folder(project.results(stage)[0]).fingerprint for project in (planned, base)}) > 1:
                return True
    return False


def _base(search: Search, text: Blend | None, out: Path) -> FolderDatabase:
    """The database that the new folder starts from, once it is known to fit the text."""
    if not isinstance(search, FolderSearch):
        raise InvalidValue(
            f"{search.database.path} does not hold its embedder and vectors, so it cannot take new text; use "
            "build_retro(corpus, out, valid=new_text) on its corpus."
        )
    base = search.database
    _check_apart(out, base.project)
    base.project.stage("query")
    base.check_unchanged(*base.project.stages)
    corpora = [corpus for corpus, _ in text.parts.values()] if text is not None else []
    if any(corpus.require_tokenizer().fingerprint != base.tokenizer.fingerprint for corpus in corpora):
        raise InvalidValue(
            "The corpus has another tokenizer than the database; build it with tokenizer=retro.tokenizer."
        )
    return base


def _pipeline(search: Any, chunking: Chunking, index: Index, resources: Resources) -> Pipeline:
    """The pipeline that built the database, for other chunks."""
    project = search.database.project
    embedder = search.checked_embedder if "embed" in project.stages else None
    return Pipeline(chunking, embedder, index, search.database.num_neighbors, resources, project.restriction)


def _refuse_other(existing: Project, planned: Project, overwrite: bool) -> None:
    if existing.stages and existing.stages != planned.stages and not overwrite:
        before, now = (store.Plan("", 0, inputs=project.plan("chunk")[1]) for project in (existing, planned))
        raise store.refuse_changed(planned.path, now.differences(before))


def _finish(project: Project, overwrite: bool) -> None:
    project.write()
    if overwrite:
        project.remove_unused()


def build_for_new_text(search: Search, text: Blend, out: Path, resources: Resources) -> Embedder | None:
    """Write a Retro folder with this database, and ``text`` as its validation split. Returns the embedder."""
    base = _base(search, text, out)
    earlier = base.project
    chunking = Chunking({"valid": whole_parts(text, "The corpus")}, base.chunk_length, earlier=base.table)
    pipeline = _pipeline(search, chunking, earlier.stored_index(len(base)), resources)
    inputs = {"the database": earlier.stages["query"]["folder"], _VALIDATION: text.fingerprint}
    with store.writer_lock(out):
        existing, project = Project.existing(out, resources.overwrite), _plan(earlier, out, inputs)
        if _CONTENT in existing.plan("chunk")[1] or _holds_other_database(project, earlier):
            project = _plan(earlier, out, inputs | {_CONTENT: _content(earlier)})
        _refuse_other(existing, project, resources.overwrite)
        for stage in project.stages:
            store.share(store.open_folder(earlier.results(stage)[0]), project.results(stage)[0])
            if stage != "index":
                pipeline.run(stage, project)
        if pipeline.embedder:
            pipeline.embedder.note_location(project.folder("embed", "train"))
        origin = {"database": store.cite(earlier.path), **cite_text("valid", text)}
        _finish(replace(project, origin=origin), resources.overwrite)
    return pipeline.embedder


def _content(project: Project) -> str:
    return store.fingerprint([project.content(stage) for stage in project.stages])


def named_documents(name: str, given: Any, datasets: list[str]) -> list[tuple[int, int]]:
    """The (dataset, document) of each entry: a document's number, or a dataset's name or number with it."""
    if is_instance(given, "pandas", "DataFrame") and {"dataset", "document"} <= set(given.columns):
        given = zip(given["dataset"], given["document"], strict=True)
    if isinstance(given, str | Mapping) or is_instance(given, "pandas", "DataFrame") or not isinstance(given, Iterable):
        raise InvalidValue(f"{name}={given!r:.80} is not valid; give document numbers, or (dataset, document) pairs.")
    found = set()
    for entry in given:
        if isinstance(entry, bool | np.bool_):
            raise InvalidValue(f"{name} is a mask; give the documents' numbers, which are np.flatnonzero(mask).")
        is_pair = isinstance(entry, tuple | list | np.ndarray) and len(entry) == 2
        if not is_pair and len(datasets) > 1:
            raise InvalidValue(
                f"{name} holds {entry!r:.80}, which could be a document of any of the datasets {datasets}; give "
                f"(dataset, document) pairs, such as ({datasets[0]!r}, 3)."
            )
        dataset, document = entry if is_pair else (0, entry)
        if isinstance(dataset, str):
            dataset = datasets.index(check_choice("dataset", dataset, datasets))
        found.add((check_id("dataset", dataset, len(datasets)), check_id("document", document, 1 << 44)))
    return sorted(found)


def _remaining(base: FolderDatabase, removed: list[tuple[int, int]]) -> dict[str, list[Part]]:
    """Each split's documents without the removed ones. Validation text of its own has other numbers, so it stays."""
    parts: dict[str, list[Part]] = {name: [] for name in base.splits}
    missing, last = set(removed), dict.fromkeys(range(len(base.datasets)), -1)
    for name, split in base.splits.items():
        table, is_affected = split.table, name == "train" or _VALIDATION not in base.project.plan("chunk")[1]
        for dataset, label in enumerate(table.datasets):
            rows = np.arange(table.find(dataset, 0), table.find(dataset + 1, 0))
            numbers = table.documents["document"][rows]
            goes = np.isin(numbers, [document for each, document in removed if each == dataset and is_affected])
            missing -= {(dataset, document) for document in numbers[goes].tolist()}
            if is_affected:
                last[dataset] = max(last[dataset], int(numbers.max(initial=-1)))
            parts[name].append(TablePart(label, table, numbers[~goes], table.records[dataset], rows[~goes]))
    for dataset, document in sorted(missing):  # It may have been dropped as a leak, whose number is not recorded.
        if not base.table.dropped or document > last[dataset] + base.table.dropped:
            raise OutOfRange(
                f"{base.path} has no document {document} in the dataset {base.table.datasets[dataset]!r}; take it "
                "out of remove."
            )
    return parts


def _added(add: Corpus | Blend | None, name: str | None, datasets: list[str]) -> Blend | None:
    if add is None:
        return None
    added = as_blend(add, "add")
    if isinstance(add, Corpus):
        free = next(label for n in itertools.count(1) if (label := f"added-{n}") not in datasets)
        added = Blend({free if name is None else name: (add, 1)})
    if taken := [label for label in added.parts if label in datasets]:
        raise InvalidValue(f"The database already has a dataset called {taken[0]!r}; give the new one another name.")
    return added


def _weights(base: FolderDatabase, parts: list[Part]) -> dict[str, float]:
    """A new dataset's weight is its share of all chunks. The earlier ones share the rest in their proportions."""
    sizes = {part.name: count_chunks([part], base.chunk_length) for part in parts}
    earlier, total = {name: weight for weight, name in base.datasets}, sum(sizes.values())
    new = {name: size / total for name, size in sizes.items() if name not in earlier}
    return {name: weight * (1 - sum(new.values())) for name, weight in earlier.items()} | new


def _updated_index(earlier: Project, rows: int, given: Any, recall: float | None) -> Index:
    """The index that was asked for, or else the earlier one with its recall."""
    stored = earlier.plan("index")[0]
    if given is None and stored["index"].startswith(OWN):
        raise InvalidValue(f"This folder was searched by your {stored['index']}, which is not stored; pass index=.")
    kept_recall = stored["recall"] if given is None and recall is None else recall
    index = as_index(stored["index"] if given is None else given, rows, kept_recall)
    if index.uses_vectors and "embed" not in earlier.stages:
        raise InvalidValue(
            f"index={index.name!r} needs vectors, and this folder has none; start from build_retro with it."
        )
    index.check(rows)
    return index


def build_update(
    search: Search,
    add: Corpus | Blend | None,
    name: str | None,
    remove: Any,
    out: Path,
    resources: Resources,
    given_index: Any,
    recall: float | None,
) -> Embedder | None:
    """Write a Retro folder with documents added to the database, and others removed. Returns the embedder."""
    datasets = search.database.train.datasets
    added = _added(add, name, datasets)
    base, removed = _base(search, added, out), named_documents("remove", () if remove is None else remove, datasets)
    earlier, parts = base.project, _remaining(base, removed)
    new_parts = whole_parts(added, "add") if added is not None else []
    if where := earlier.restriction:
        for part in new_parts:
            fields = part.kept.types if part.kept else ()
            where.check_fields(fields, fields)
    parts["train"] += new_parts
    for split, remaining in parts.items():
        if not count_chunks(remaining, base.chunk_length):
            raise InvalidValue(f"remove leaves no {split} text in {earlier.path}; keep at least one document of it.")
    chunking = Chunking(parts, base.chunk_length, seed=earlier.plan("chunk")[0]["seed"], earlier=base.table)
    index = _updated_index(earlier, count_chunks(parts["train"], base.chunk_length), given_index, recall)
    pipeline = replace(
        _pipeline(search, chunking, index, resources),
        earlier_vectors=earlier.with_vectors,
        earlier_neighbors=earlier if earlier.plan("index")[0]["index"] == index.name == "exact" else None,
    )

    # A user's index without a fingerprint is known by its state. If that cannot be read, it never counts as the same.
    state = (index.state or uuid.uuid4().hex) if isinstance(index, OwnIndex) and index.opaque else None
    inputs = {
        "the database": _content(earlier),
        "the added text": added.fingerprint if added is not None else "",
        "the list of removed documents": store.fingerprint(removed),
        "the index": store.fingerprint(index.name, index.recall, state),
    }
    inputs |= {label: value for label, value in earlier.plan("chunk")[1].items() if label == _VALIDATION}
    origin = {"updated from": store.cite(earlier.path), "removed documents": len(removed)}
    project = replace(
        _plan(earlier, out, inputs),
        defaults=earlier.defaults | {"weights": _weights(base, parts["train"])},
        origin=origin | (cite_text("added", added) if added is not None else {}),
    )
    project.stages["index"]["parameters"] = index_plan(index)[0]
    with suppress(WorkbenchError):  # A finished folder may be read-only.
        if Project.open(out).stages == project.stages and all(map(project.content, project.stages)):
            return pipeline.embedder
    with store.writer_lock(out):
        _refuse_other(Project.existing(out, resources.overwrite), project, resources.overwrite)
        for stage in project.stages:
            pipeline.run(stage, project)
        _finish(project, resources.overwrite)
    return pipeline.embedder
