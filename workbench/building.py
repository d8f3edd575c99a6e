"""``build_retro``: from a corpus to every chunk's neighbors."""

from collections.abc import Sequence
from typing import Any

from workbench import launch, store
from workbench.corpus import Blend, Corpus, as_blend
from workbench.corpus.blend import cite_text
from workbench.database.base import check_seq_length
from workbench.database.chunking import Chunking, split_parts
from workbench.database.pipeline import Pipeline
from workbench.database.planning import Build, choose_embedder, choose_index
from workbench.database.project import STAGES, Project
from workbench.database.resources import Resources
from workbench.database.restriction import Restriction
from workbench.errors import InvalidValue, check_bool, check_choice, check_float, check_int
from workbench.inspector import RetroInspector


def build_retro(
    corpus: Corpus | Blend,
    out: store.StrPath,
    chunk_length: int = 64,
    seq_length: int = 512,
    valid_fraction: float = 0.05,
    embedder: Any = "tfidf",
    index: Any = "auto",
    num_neighbors: int = 20,
    seed: int = 0,
    *,
    valid: Corpus | Blend | None = None,
    recall: float | None = None,
    drop_leaks: bool | None = None,
    where: str | None = None,
    vectors_from: RetroInspector | store.StrPath | None = None,
    stages: str | Sequence[str] | None = None,
    workers: int | None = None,
    batch_size: int = 128,
    device: str = "auto",
    nodes: launch.Nodes | None = None,
    overwrite: bool = False,
) -> RetroInspector:
    """Cut a corpus into chunks, embed them, index the training chunks, and store every chunk's neighbors.

    Each stage resumes where it stopped, and a finished folder is only opened.

    Args:
        corpus: The text. Its training documents become the database.
        out: The Retro folder to write.
        chunk_length: The number of tokens in a chunk.
        seq_length: The default length of a sample, a multiple of ``chunk_length``. No stage depends on it.
        valid_fraction: The share of the documents that is held out for validation.
        embedder: ``"tfidf"``, a hub name or folder of an encoder, a bi-encoder's checkpoint or run, or a function from
            a list of texts to an array.
        index: ``"auto"``, ``"exact"``, ``"bm25"``, ``"lsh"``, ``"hybrid"``, a faiss factory string, or an object with
            ``build(vectors)`` and ``search(queries, k)``.
        num_neighbors: How many neighbors a chunk gets.
        seed: Chooses the split, and the samples on which the embedder and the index are fitted.
        valid: Validation text, instead of a split of ``corpus``.
        recall: The recall@10 that the index must reach, or the build fails. A faiss or LSH index tunes itself to it. By
            default 0.96, or 0.93 above a million chunks, and 0.95 for LSH.
        drop_leaks: Leave out the training documents that nearly copy a validation document. By default a new folder
            does, and one that exists keeps its setting.
        where: Which documents may be neighbors, by their kept fields: ``"neighbor.year < query.year"``, or
            ``"neighbor.source == 'wiki'"``. Join several comparisons with ``and``.
        vectors_from: Another Retro folder of this embedder. Chunks that it also holds are not embedded again.
        stages: Run only these of ``"chunk"``, ``"embed"``, ``"index"`` and ``"query"``.
        workers: Processes on this machine. By default each stage chooses a number that suits its size.
        batch_size: How many chunks the embedder gets at once.
        device: ``"auto"``, ``"cpu"``, or a kind such as ``"cuda"``, for the embedder and for exact search.
        nodes: Share the work with other machines that make the same call on a shared folder.
        overwrite: Replace a folder of other settings. Only the stages that a change affects are built again.
    """
    root = store.as_path("out", out)
    resources = Resources(workers, batch_size, device, nodes or launch.Nodes(), overwrite)
    chunk_length, seed = check_int("chunk_length", chunk_length, 2), check_int("seed", seed, 0)
    blend, num_neighbors = as_blend(corpus), check_int("num_neighbors", num_neighbors)
    defaults = {
        "seq_length": check_seq_length(seq_length, chunk_length),
        "weights": {name: weight for name, (_, weight) in blend.parts.items()},
    }
    names = [stages] if isinstance(stages, str) else STAGES if stages is None else stages
    if not (asked := {check_choice("stages", name, STAGES) for name in names}):
        raise InvalidValue(f"stages is empty; name some of {', '.join(STAGES)}, or pass None for all.")
    fraction = check_float("valid_fraction", valid_fraction, 0, 1) if valid is None else None
    parts = split_parts(blend, valid, fraction, seed)
    stored = Project.existing(root, resources.overwrite)
    if drop_leaks is None:
        drop_leaks = stored.plan("chunk")[0].get("drop_leaks", True)
    chunking = Chunking(parts, chunk_length, fraction, check_bool("drop_leaks", drop_leaks), seed)
    restriction = None if where is None else Restriction(where)
    index = choose_index(index, recall, chunking, stored)
    embedder = choose_embedder(embedder, chunking, stored) if index.uses_vectors else None
    origin = cite_text("corpus", blend) | (cite_text("valid", as_blend(valid)) if valid is not None else {})
    origin |= {"seed": seed, "valid_fraction": fraction, **(embedder.origin if embedder else {})}
    donor = vectors_from.path if isinstance(vectors_from, RetroInspector) else vectors_from
    vectors = None if donor is None else Project.open(store.as_path("vectors_from", donor)).with_vectors
    pipeline = Pipeline(chunking, embedder, index, num_neighbors, resources, restriction, vectors)
    Build(pipeline, stored, defaults, origin, asked).run()
    return RetroInspector(root, embedder=embedder, device=device)
