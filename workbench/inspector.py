"""``RetroInspector``: one facade over a chunk database, its analysis, the models that read it, and the widgets.

Methods that run a model or show a widget import what they need, so opening a folder loads neither torch nor Jupyter.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import launch, store
from workbench.analysis.audit import audit
from workbench.analysis.leaks import Leak
from workbench.analysis.marks import Marks
from workbench.analysis.survey import Passages, Place, Survey, choose_samples, compare_neighbors
from workbench.corpus import Blend, Corpus, Tokenizer, as_blend
from workbench.database import database_of, open_database, open_search
from workbench.database.derived import build_for_new_text, build_update
from workbench.database.resources import Resources
from workbench.database.retrieved import neighbor_table
from workbench.errors import InvalidValue, NotFound, WorkbenchError, check_bool, check_int
from workbench.megatron_methods import MegatronMethods
from workbench.retrieval.embedders import load_embedder

if TYPE_CHECKING:
    import pandas as pd

    from workbench.inference.evaluation import Evaluation
    from workbench.inference.explanation import Edits
    from workbench.inference.generation import Generation
    from workbench.matching import SuffixIndex
    from workbench.views.neighbor_browser import NeighborBrowser
    from workbench.views.statistics import Statistics


class RetroInspector(MegatronMethods):
    """The samples, database and neighbors of a Retro folder, or of a work directory of Megatron-LM's.

    In every method, ``data_key`` names a split, such as ``"train"`` or ``"valid"``. ``sample_id`` numbers the samples
    of that split, and ``chunk_id`` the chunks of that sample.

    Args:
        path: The folder.
        seq_length: A sample length other than the stored default: any multiple of the chunk length. Megatron's samples
            have a fixed length.
        embedder: For ``search``, where the folder does not hold its embedder.
        relocate: For a Megatron directory: old folders of its corpus or vocabularies, mapped to where they are now.
        tokenizer: For a Megatron directory whose tokenizer is not of GPT-2's kind.
        device: Where the embedder runs: ``"auto"``, ``"cpu"``, or a kind such as ``"cuda"``.
    """

    def __init__(
        self,
        path: store.StrPath,
        seq_length: int | None = None,
        *,
        embedder: Any = None,
        relocate: Mapping[store.StrPath, store.StrPath] | None = None,
        tokenizer: Any = None,
        device: str = "auto",
    ) -> None:
        self.database = open_database(path, seq_length, relocate, tokenizer)
        device = launch.check_device(device)
        self.searcher = open_search(self.database, None if embedder is None else load_embedder(embedder), device)

    def __repr__(self) -> str:
        chunks = ""
        with suppress(WorkbenchError):
            chunks = f"chunks={len(self.database):_}, "
        samples = "".join(f", {name}_samples={split.num_samples:_}" for name, split in self.database.splits.items())
        return f"RetroInspector({chunks}chunk_length={self.chunk_length}{samples})"

    @property
    def path(self) -> Path:
        return self.database.path

    @property
    def chunk_length(self) -> int:
        return self.database.chunk_length

    @property
    def seq_length(self) -> int:
        return self.database.seq_length

    @property
    def num_neighbors(self) -> int:
        return self.database.num_neighbors

    @property
    def tokenizer(self) -> Tokenizer:
        return self.database.tokenizer

    # ---- Neighbors

    def summary(self) -> pd.DataFrame:
        """The folder's settings and counts."""
        import pandas as pd

        facts = {"chunk_length": self.chunk_length, "seq_length": self.seq_length}
        with suppress(NotFound):
            facts["database chunks"] = len(self.database)
        facts |= {f"{name} samples": split.num_samples for name, split in self.database.splits.items()}
        return pd.Series(facts | self.database.describe(), dtype=object).to_frame("value")

    def neighbors(self, sample_id: int, chunk_id: int, data_key: str = "train") -> pd.DataFrame:
        """The neighbors of chunk ``chunk_id`` of sample ``sample_id`` in the split ``data_key``, best first.

        ``overlap`` is the longest run of tokens that the chunk shares with the neighbor and its continuation.
        ``next_overlap`` is the same for the following chunk, which Retro predicts from these neighbors. A missing
        neighbor has no row. The last columns are the fields that the corpus kept.
        """
        sample, at = self._chunk(sample_id, chunk_id, data_key)
        pair = slice(at, at + 2)
        return neighbor_table(
            self.database, sample.neighbors[at], sample.scores[at], sample.tokens[pair], sample.mask[pair]
        )

    def search(self, text: str, k: int = 10) -> pd.DataFrame:
        """The ``k`` database chunks nearest to ``text``, in the columns of ``neighbors``."""
        if not isinstance(text, str) or not text.strip():
            raise InvalidValue(f"text={text!r:.80} cannot be searched for; give a string with some words.")
        scores, ids = self.searcher([text], min(check_int("k", k), len(self.database)))
        tokens = np.array([self.tokenizer.encode(text) or [-1]] * 2)
        return neighbor_table(self.database, ids[0], scores[0], tokens, np.array([[True], [False]]))

    def find(self, text: str, limit: int | None = 100) -> pd.DataFrame:
        """Where ``text`` occurs word for word, in both splits: up to ``limit`` rows, as in ``SuffixIndex.find``.

        ``data_key``, ``sample_id`` and ``chunk_id`` name the chunk in which each hit starts. A small folder is indexed
        at the first search, and a large or read-only one needs ``index_text``.
        """
        return self.database.exact.table(self.database.exact.find(text, limit))

    def index_text(
        self,
        out: store.StrPath | None = None,
        *,
        workers: int | None = None,
        nodes: launch.Nodes | None = None,
        overwrite: bool = False,
    ) -> dict[str, SuffixIndex]:
        """Build or open a ``SuffixIndex`` for each split. ``find`` and this inspector's browsers then use them.

        They are kept in this folder, or in ``out``. ``workers``, ``nodes`` and ``overwrite`` are as in their ``build``.
        """
        resources = Resources(workers, nodes=nodes or launch.Nodes(), overwrite=overwrite)
        self.database.exact.build(None if out is None else store.as_path("out", out), resources)
        return dict(self.database.exact.indexes)

    def neighbors_for(
        self, corpus: Corpus | Blend, out: store.StrPath, *, workers: int | None = None, overwrite: bool = False
    ) -> RetroInspector:
        """An inspector whose ``"valid"`` split is all of ``corpus``, with neighbors from this database.

        ``out`` becomes a whole Retro folder, which shares the database's files by hard links where the disk allows.
        ``workers`` and ``overwrite`` are as in ``build_retro``.
        """
        root, resources = (
            store.as_path("out", out),
            Resources(workers, device=self.searcher.device, overwrite=overwrite),
        )
        embedder = build_for_new_text(self.searcher, as_blend(corpus), root, resources)
        return RetroInspector(root, self.seq_length, embedder=embedder, device=resources.device)

    def update(
        self,
        out: store.StrPath,
        add: Corpus | Blend | None = None,
        remove: Any = None,
        *,
        name: str | None = None,
        index: Any = None,
        recall: float | None = None,
        workers: int | None = None,
        overwrite: bool = False,
    ) -> RetroInspector:
        """A new Retro folder with documents added and removed. Only new chunks are embedded, and this folder stays.

        A (dataset, document) names the same text in both folders. An interrupted update resumes.

        Args:
            out: The folder to write.
            add: A corpus, all of which joins the database as a dataset of its own.
            remove: Document numbers, or (dataset, document) pairs, as in the table of ``neighbors``.
            name: The name of the new dataset. By default ``"added-1"``, ``"added-2"`` and so on.
            index: As in ``build_retro``. By default this folder's, but your own index has to be passed again.
            recall: As in ``build_retro``. By default this folder's, if the index stays.
            workers: As in ``build_retro``.
            overwrite: Replace another result of an update or a build in ``out``.
        """
        root = store.as_path("out", out)
        resources = Resources(workers, device=self.searcher.device, overwrite=overwrite)
        embedder = build_update(self.searcher, add, name, remove, root, resources, index, recall)
        return RetroInspector(root, self.seq_length, embedder=embedder, device=resources.device)

    # ---- Analysis

    def overlaps(
        self,
        data_key: str = "train",
        *,
        k: int = 10,
        limit: int | None = 2000,
        seed: int = 0,
        random_neighbors: bool = False,
    ) -> pd.DataFrame:
        """A row for each chunk: its largest ``overlap`` and ``next_overlap``, and ``r``, the overlap's share of it.

        Args:
            data_key: The split to measure.
            k: How many of each chunk's neighbors count.
            limit: About this many chunks are measured, from random samples. ``None`` measures all.
            seed: Chooses the samples.
            random_neighbors: Draw the neighbors at random, as a control.
        """
        split, chance = self.database.split(data_key), np.random.default_rng(seed) if random_neighbors else None
        return Survey(self.database, check_int("k", k), chance).add(split, choose_samples(split, limit, seed)).chunks

    def audit(self, *, limit: int | None = 100_000, seed: int = 0) -> pd.DataFrame:
        """A row for each check: its ``count`` among ``checked``, its ``severity``, and ``examples`` to ``browse``.

        Of a split or database with more than ``limit`` chunks, ``seed`` chooses a sample. ``None`` reads everything.
        """
        return audit(self.database, None if limit is None else check_int("limit", limit), check_int("seed", seed, 0))

    def compare(
        self, other: RetroInspector, data_key: str = "train", *, k: int = 10, limit: int | None = 5000, seed: int = 0
    ) -> pd.DataFrame:
        """A row for these neighbors, and one for those that ``other`` holds for the same chunks.

        ``data_key``, ``k``, ``limit`` and ``seed`` are as in ``overlaps``. ``browse(beside=other)`` shows both sets.
        """
        return compare_neighbors(self.database, database_of("other", other), data_key, check_int("k", k), limit, seed)

    def marks(self, path: store.StrPath) -> pd.DataFrame:
        """The marks that ``browse(marks=path)`` saved, a row for each. ``browse(examples=...)`` walks through them.

        ``sample_id``, ``chunk_id`` and ``neighbor_chunk`` are this inspector's, as in ``neighbors``. Marks on text that
        this folder does not hold have no row, and stay in the file.
        """
        file = store.as_path("marks", path)
        if not file.is_file():
            raise NotFound(f"{file} does not exist; make marks with browse(marks=...), or check the path.")
        return Marks(file).table(self.database)

    # ---- Models

    def explain(
        self,
        model: Any,
        sample_id: int,
        data_key: str = "valid",
        *,
        num_neighbors: int | None = None,
        edits: Edits | None = None,
        template: str | None = None,
        device: str = "auto",
    ) -> pd.DataFrame:
        """A row for each token of a sample: its loss with retrieval on and off, and what it attended to most.

        Row i scores ``text[i + 1]``. Padding has a row too, with no loss, in which ``scored`` is false. ``seen`` is
        true for text that the model trained on, or that has a near copy in its training text or in the database.

        Args:
            model: A run (its last checkpoint), a checkpoint, a hub name or a loaded model. A Retro reads neighbors by
                cross-attention. Any other causal model gets the previous chunk's neighbors in its context.
            sample_id: The sample to score.
            data_key: Its split.
            num_neighbors: By default as many as a Retro was trained with, and two for other models.
            edits: Maps (chunk_id, neighbor) to None to drop that neighbor, a database id to swap in, or a new text,
                which is cut to a neighbor's length.
            template: How a model that is no Retro is shown each neighbor; by default ``"{neighbor}\\n\\n"``.
            device: Where the model runs. With ``"auto"`` a loaded model stays where it is.
        """
        from workbench.inference.explanation import Explanation
        from workbench.inference.readers import open_reader

        reader = open_reader(model, self.database, template, device)
        return Explanation(reader, data_key, sample_id, num_neighbors, edits).tokens()

    def leave_one_out(
        self,
        model: Any,
        sample_id: int,
        chunk_id: int,
        data_key: str = "valid",
        *,
        num_neighbors: int | None = None,
        edits: Edits | None = None,
        template: str | None = None,
        device: str = "auto",
    ) -> pd.DataFrame:
        """A row for each neighbor of chunk ``chunk_id``. ``gain`` is how much the next chunk's loss rises without it.

        ``model``, ``sample_id``, ``data_key``, ``num_neighbors``, ``edits``, ``template`` and ``device`` are as in
        ``explain``.
        """
        from workbench.inference.explanation import Explanation
        from workbench.inference.readers import open_reader

        at, reader = self._chunk(sample_id, chunk_id, data_key)[1], open_reader(model, self.database, template, device)
        return Explanation(reader, data_key, sample_id, num_neighbors, edits).leave_one_out(at)

    def evaluate(
        self,
        model: Any,
        data_key: str = "valid",
        *,
        baseline: Any = None,
        num_neighbors: int | None = None,
        neighbor_counts: Sequence[int] | None = None,
        retrievers: Mapping[str, RetroInspector] | None = None,
        database_shares: Sequence[float] | None = None,
        limit: int | None = 2000,
        seed: int = 0,
        allow_seen: bool = False,
        exclude: Any = None,
        out: store.StrPath | None = None,
        overwrite: bool = False,
        template: str | None = None,
        device: str = "auto",
    ) -> Evaluation:
        """Score the chunks that follow a retrieval with retrieval on, off, and with random neighbors.

        Every condition scores the same tokens. ``model``, ``num_neighbors``, ``template`` and ``device`` are as in
        ``explain``.

        Args:
            data_key: The split to score.
            baseline: A model that was trained without retrieval, against which the gain is then measured.
            neighbor_counts: Also score with each of these numbers of neighbors.
            retrievers: Also score with the neighbors of these inspectors, by name. They hold the same samples.
            database_shares: Also search again in random shares of the database's documents, such as ``(0.1, 1)``.
            limit: About this many chunks are scored, from random samples. ``None`` scores all.
            seed: Chooses the samples, the random neighbors and the intervals' resamples.
            allow_seen: Also score the documents that the model or the baseline trained on, and those with a near copy
                in the training text or the database. By default they are left out.
            exclude: Score as if the database lacked these documents, which are named as in ``update(remove=)``.
            out: A folder for the evaluation. An interrupted call then resumes, and a finished one is not repeated.
            overwrite: Replace another evaluation in ``out``.
        """
        from workbench.inference.readers import open_reader
        from workbench.inference.scoring import Experiment

        if not isinstance(retrievers, Mapping | None):
            raise InvalidValue(f"retrievers={retrievers!r:.80} is not valid; give a dict of names and RetroInspectors.")
        for name, other in (retrievers or {}).items():
            database_of(f"retrievers[{name!r}]", other)
        split, allow_seen = self.database.split(data_key), check_bool("allow_seen", allow_seen)
        reader = open_reader(model, self.database, template, device)
        experiment = Experiment(reader, self.searcher, split, num_neighbors, seed, exclude)
        experiment.add_random()
        if baseline is not None:
            experiment.add_baseline(open_reader(baseline, self.database, None, device))
        experiment.add_neighbor_counts(neighbor_counts)
        experiment.add_retrievers({str(name): other.searcher for name, other in (retrievers or {}).items()})
        experiment.add_database_shares(database_shares)
        return experiment.run(experiment.choose(limit, allow_seen), allow_seen, out=out, overwrite=overwrite)

    def attribute(
        self,
        model: Any,
        data_key: str = "valid",
        *,
        num_neighbors: int | None = None,
        limit: int | None = 2000,
        seed: int = 0,
        allow_seen: bool = False,
        template: str | None = None,
        device: str = "auto",
    ) -> pd.DataFrame:
        """A row for each database document that was read, most helpful first.

        ``gain`` is the nats that the scored text loses in all without the document and its near ``copies``, when the
        next candidates take their places. Together they have one row, which names the first of them and counts all
        their ``reads``. ``group`` lists them for ``evaluate(exclude=)``.

        ``model``, ``data_key``, ``num_neighbors``, ``limit``, ``seed``, ``allow_seen``, ``template`` and ``device`` are
        as in ``evaluate``, and the same chunks are scored.
        """
        from workbench.inference.attribution import attribute
        from workbench.inference.readers import open_reader
        from workbench.inference.scoring import Experiment

        split, allow_seen = self.database.split(data_key), check_bool("allow_seen", allow_seen)
        reader = open_reader(model, self.database, template, device)
        experiment = Experiment(reader, self.searcher, split, num_neighbors, seed)
        return attribute(experiment, self.database, experiment.choose(limit, allow_seen), allow_seen)

    def generate(
        self,
        model: Any,
        prompt: str,
        max_tokens: int = 100,
        *,
        temperature: float = 1.0,
        top_k: int | str | None = "auto",
        top_p: float = 1.0,
        seed: int = 0,
        num_neighbors: int | None = None,
        min_run: int = 4,
        template: str | None = None,
        device: str = "auto",
    ) -> Generation:
        """Continue a prompt, searching the database after each whole chunk, and trace what was copied.

        ``model``, ``num_neighbors``, ``template`` and ``device`` are as in ``explain``.

        Args:
            prompt: The text to continue. If it is shorter than a chunk, it is searched for as it is.
            max_tokens: Generation stops after this many tokens, or at an end token.
            temperature: Divides the logits. 0 takes the likeliest token.
            top_k: Only this many of the likeliest tokens can be drawn. ``"auto"`` is 40, or all if ``top_p`` is below
                1. None and 0 are all.
            top_p: Of those, only the likeliest that together have this probability can be drawn.
            seed: The same seed gives the same text.
            min_run: A span counts as copied from this many tokens on.
        """
        from workbench.inference.generation import generate
        from workbench.inference.readers import open_reader
        from workbench.inference.sampling import Sampler

        sampler, reader = (
            Sampler(max_tokens, temperature, top_k, top_p, seed),
            open_reader(model, self.database, template, device),
        )
        return generate(reader, self.searcher, prompt, sampler, num_neighbors, min_run)

    # ---- Widgets and plots

    def browse(
        self,
        sample_id: int | Place | Passages = 0,
        chunk_id: int = 0,
        data_key: str | None = None,
        *,
        num_neighbors: int | None = None,
        model: Any = None,
        examples: Any = None,
        beside: RetroInspector | None = None,
        marks: store.StrPath | None = None,
        template: str | None = None,
        device: str = "auto",
    ) -> NeighborBrowser:
        """A widget for reading samples beside their neighbors.

        Args:
            sample_id: The sample to start at: a number, or an ``audit`` row's ``example``.
            chunk_id: The chunk to start at.
            data_key: The split to start in: by default ``"train"``, or ``"valid"`` with a model.
            num_neighbors: How many neighbors are shown.
            model: Also show what the neighbors did to each token's loss. ``model``, ``template`` and ``device`` are as
                in ``explain``.
            examples: Walk through these: the examples of an ``audit`` row, or rows of ``overlaps()`` or ``marks()``.
            beside: Another inspector over the same chunks, whose neighbors are shown next to these.
            marks: A JSON Lines file in which to keep the marks that you give to neighbors.
        """
        if isinstance(sample_id, Leak | Passages):
            sample_id, examples = 0, sample_id
        elif isinstance(sample_id, Place):
            sample_id, chunk_id, data_key = sample_id
        options: dict[str, Any] = {"examples": examples, "marks": marks}
        if model is not None:
            from workbench.views.explain_browser import ExplainBrowser

            if beside is not None:
                raise InvalidValue("beside cannot be shown with a model; compare losses with evaluate(retrievers=...).")
            options |= {"model": model, "template": template, "device": device}
            return ExplainBrowser(self, sample_id, chunk_id, data_key, num_neighbors, **options)
        from workbench.views.neighbor_browser import NeighborBrowser

        if template is not None:
            raise InvalidValue(f"template={template!r:.80} says how a model is shown neighbors; pass model= too.")
        count, split = 4 if num_neighbors is None else num_neighbors, "train" if data_key is None else data_key
        return NeighborBrowser(self, sample_id, chunk_id, split, count, beside=beside, **options)

    def statistics(
        self, *, k: int = 10, limit: int | None = 5000, seed: int = 0, marks: store.StrPath | None = None
    ) -> Statistics:
        """A widget of overlap, scores, sources and hub chunks. A click on a bar filters the browser below it.

        ``k``, ``limit`` and ``seed`` are as in ``overlaps``, for each split. ``marks`` is as in ``browse``.
        """
        from workbench.views.statistics import Statistics

        return Statistics(self, check_int("k", k), limit, seed, marks=marks)

    def plot_overlaps(self, ax: Any = None, *, k: int = 10, limit: int | None = 2000) -> Any:
        """Plot the share of chunks that share a run of each length with a neighbor, and with a random chunk.

        ``ax`` is the matplotlib axes to draw on, and ``k`` and ``limit`` are as in ``overlaps``.
        """
        from workbench.views.overlap_plot import plot_overlaps

        return plot_overlaps(self, ax, k, limit)
