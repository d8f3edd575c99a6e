"""Neighbours for new text, from a database that exists."""

from __future__ import annotations

from pathlib import Path

from workbench import store
from workbench.corpus import Blend
from workbench.errors import InvalidValue
from workbench.retrieval import IndexBuilder
from workbench.retrieval.embedders import Embedder
from workbench.retrieval.indexes import stored_index
from workbench.retro.backend import Backend
from workbench.retro.chunks import ChunkTable, build_chunks, whole_parts
from workbench.retro.folder import FolderBackend
from workbench.retro.project import Project
from workbench.retro.search import Side, build_neighbors


def build_for_new_text(base: Backend, text: Blend, out: Path, workers: int | None, overwrite: bool) -> Embedder | None:
    """Write a Retro folder with ``base``'s training side and ``text`` as its validation side. Returns the embedder."""
    if not isinstance(base, FolderBackend):
        raise InvalidValue(
            f"{base.path} does not hold its embedder and vectors, so it cannot take new text; use "
            "build_retro(corpus, out, valid=new_text) on its corpus."
        )
    if out == base.path:
        raise InvalidValue(f"out={str(out)!r} is the database's own folder; choose another.")
    if any(corpus._require_tokenizer().fingerprint != base.tokenizer.fingerprint for corpus, _ in text.parts.values()):
        raise InvalidValue(
            "The corpus has another tokenizer than the database; build it with tokenizer=retro.tokenizer."
        )
    parts, num_neighbors = whole_parts(text), base.num_neighbors
    if not any(part.chunk_counts(base.chunk_length).any() for part in parts):
        raise InvalidValue("The corpus holds no text; pass one with a document that is not empty.")
    embedder = base.embedder if "embed" in base.project.stages and base.ready_embedder else None
    inputs = {"the database": base.project.stages["query"]["folder"], "the validation corpus": text.fingerprint}
    stages = {
        name: {**stage, "folder": f"{name}-{store.fingerprint(name, inputs)[:12]}", "inputs": inputs}
        for name, stage in base.project.stages.items()
    }
    project = Project(out, stages, base.project.defaults)
    with store.writer_lock(out):
        stored = Project.existing(out, overwrite).stages
        if stored and stored != stages and not overwrite:
            before = store.Plan("", 0, inputs=stored["chunk"]["inputs"])
            raise store.refuse_changed(out, store.Plan("", 0, inputs=inputs).differences(before))
        for stage in stages:
            store.share(store.open_folder(base.project.results(stage)[0]), project.results(stage)[0])
        build_chunks(parts, base.chunk_length, project.folder("chunk", "valid"), overwrite=overwrite, assist=False)
        train, valid = (
            Side(ChunkTable(project.folder("chunk", split)), project.folder("embed", split) if embedder else None)
            for split in ("train", "valid")
        )
        if valid.embeddings is not None:
            builder = IndexBuilder(
                embedder, valid.chunks, valid.embeddings, workers, device=base.device, overwrite=overwrite
            )
            builder.build_and_save_index()
        index = stored_index(stages["index"]["parameters"]["index"], base.num_chunks)
        folders = project.folder("index"), project.folder("query", "valid")
        build_neighbors(
            index,
            folders[0],
            train,
            valid,
            folders[1],
            num_neighbors,
            workers=workers,
            device=base.device,
            overwrite=overwrite,
            assist=False,
        )
        project.write()
        if overwrite:
            project.remove_unused(set())
    return embedder
