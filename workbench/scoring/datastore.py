"""kNN-LM's datastore: a key for each token of a corpus, built in resumable shards and searched by distance."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench import launch, store
from workbench.corpus import Tokenizer, as_blend
from workbench.corpus.duplicates import Documents
from workbench.errors import Conflict, Damaged, InvalidValue, check_int
from workbench.inference.networks import evaluating
from workbench.retrieval.indexes import Database, Filter, Index, Queries, Search, as_index, build_into
from workbench.retrieval.indexes.approximate import FaissIndex
from workbench.retrieval.indexes.exact import ExactIndex
from workbench.retrieval.vectors import as_vectors, check_finite
from workbench.scoring.method import Passage
from workbench.scoring.model import CausalModel, Window, keys_of
from workbench.scoring.text import Text, Tokenized

KIND, INDEX, VERSION = "datastore", "datastore-index", 1
_SHARD_ROWS = 1 << 14
_SHOWN_TOKENS, _CHECKED_KEYS = 24, 64


@dataclass(frozen=True)
class _Keys:
    """The rows of each document, by which an index's recall is measured on keys of other documents."""

    edges: np.ndarray

    def groups(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, rows, side="right") - 1

    def document_spans(self, rows: np.ndarray) -> np.ndarray:
        return self.edges[self.groups(rows)[:, None] + [0, 1]]


def _row_edges(token_edges: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.maximum(np.diff(token_edges) - 1, 0).cumsum()])


def _database(folder: store.Folder) -> Database:
    keys, edges = folder.array("keys"), _row_edges(folder.array("edges"))
    return Database(keys, keys, _Keys(edges) if np.count_nonzero(np.diff(edges)) > 1 else None, by_distance=True)


def _by_distance(index: Any, rows: int, recall: float | None) -> Index:
    if not isinstance(chosen := as_index(index, rows, recall), ExactIndex | FaissIndex):
        raise InvalidValue(
            f"index={index!r:.80} cannot search by distance; give 'auto', 'exact' or a faiss factory string such as "
            "'IVF4096,PQ64'."
        )
    chosen.check(rows)
    return chosen


def _write_shard(model: CausalModel, tokens: Tokenized, index: int, folder: Path) -> None:
    """A shard has the keys of the windows whose first key lies in its range of rows."""
    edges, lead, parts = _row_edges(tokens.edges), len(model.lead), []
    low, high = index * _SHARD_ROWS, (index + 1) * _SHARD_ROWS
    with evaluating(model.network.module), np.errstate(over="ignore"):
        for number in range(np.searchsorted(edges, low, side="right") - 1, np.searchsorted(edges[:-1], high)):
            text = model.with_lead(tokens[number])
            for start in model.starts(len(text)):
                rows = model.rows_of(start, len(text))
                first = max(rows.start, lead)  # A document's first token has no key, even after a start token.
                if first < rows.stop and low <= edges[number] + first - lead < high:
                    with model.recording_keys() as keys:
                        model.run(text[start : rows.stop], np.array([rows.stop - start - 1]), False)
                    parts.append(keys_of(model, keys, rows.stop - first).astype(np.float16))
    keys_here = np.concatenate(parts) if parts else np.empty((0, model.network.size[1]), np.float16)
    if not np.isfinite(keys_here).all():
        raise InvalidValue(f"{model.name} gives keys that are not finite in float16; check its weights.")
    np.save(folder / "keys.npy", keys_here)


def _merge(job: store.Build, shards: int, model: CausalModel, text: Text, tokens: Tokenized) -> dict[str, Any]:
    parts = (job.step_path(launch.shard_name(index)) / "keys.npy" for index in range(shards))
    rows = store.join_arrays(parts, job.path / "keys.npy", np.float16, (model.network.size[1],))
    values = np.delete(tokens.tokens, tokens.edges[:-1][np.diff(tokens.edges) > 0])
    if rows != len(values):
        raise Damaged(f"The shards in {job.path} hold {rows:,} keys, not {len(values):,}; delete it, and run again.")
    for name, array in {"values": values, "tokens": tokens.tokens, "edges": tokens.edges}.items():
        np.save(job.path / f"{name}.npy", array)
    with store.StringsWriter(job.path, "titles") as titles:
        titles.extend(map(text.title, range(len(text))))
    model.tokenizer.save(job.path)
    datasets = {name: len(corpus) for name, (corpus, _) in as_blend(text.blend).parts.items()}
    return {"rows": rows, "model": model.label, "weight_sum": model.network.weight_sum, "datasets": datasets}


class Datastore:
    """The keys and values of a kNN-LM. Get one from ``Datastore.build`` or ``Datastore.open``.

    ``keys`` is a memory map of float16, with a row for each token but a document's first, in corpus order. A key is the
    input of the last block's feed-forward layer at the token before, and ``values`` holds the token itself.
    """

    def __init__(self, folder: store.Folder, index: store.Folder) -> None:
        self._folder, self._index, self.path = folder, index, folder.path
        self._database = _database(folder)
        self.keys: np.ndarray = self._database.vectors
        self.values: np.ndarray = folder.array("values")
        self._tokens = Tokenized(np.asarray(folder.array("tokens")), np.asarray(folder.array("edges")))
        self._rows, self._titles = _Keys(_row_edges(self._tokens.edges)), store.Strings(self.path, "titles")
        self.tokenizer = Tokenizer.load(self.path)
        self.model: str = folder.summary["model"]
        self.fingerprint = index.fingerprint
        self._searches: dict[str, Search] = {}

    @classmethod
    def build(
        cls,
        model: Any,
        corpus: Any,
        out: store.StrPath,
        window: int | None = None,
        stride: int | None = None,
        index: Any = "auto",
        *,
        recall: float | None = None,
        tokenizer: Any = None,
        device: str = "auto",
        workers: int | None = None,
        nodes: launch.Nodes | None = None,
        overwrite: bool = False,
    ) -> Datastore:
        """Run ``model`` over each document of ``corpus``, and store its keys in ``out``. An interrupted build resumes.

        ``model``, ``window``, ``stride``, ``tokenizer`` and ``device`` are as in ``perplexity``.

        Args:
            corpus: A ``Corpus`` or ``Blend``. If it has another tokenizer than the model, it is tokenized again.
            index: ``"exact"``, a faiss factory string, or ``"auto"``, which is exact up to 100,000 keys.
            recall: The recall@10 that an approximate index must reach. The default is ``build_retro``'s.
            workers: Processes on this machine; by default one per GPU.
            nodes: Share the work with other machines that make the same call on a shared folder.
            overwrite: Replace other keys, or another index, in ``out``. A new index keeps the keys.
        """
        root, text, assist = store.as_path("out", out), Text(as_blend(corpus), "corpus"), bool(nodes and nodes.rank)
        opened = partial(CausalModel, model, tokenizer, window, stride, guesses=[text.tokenizer])
        loaded = opened(device)
        text.read_with(loaded.tokenizer)
        plain, end = text.tokens(loaded.tokenizer), loaded.tokenizer.eod_id
        tokens = Tokenized.of(
            np.append(plain[n], end) if end is not None and text.has_end(n) else plain[n] for n in range(len(text))
        )
        if not (rows := int(_row_edges(tokens.edges)[-1])):
            raise InvalidValue("The corpus has no document of two tokens, so there is no key; give more text.")
        chosen, shards = _by_distance(index, rows, recall), -(-rows // _SHARD_ROWS)
        kind = next(loaded.network.module.parameters()).device.type
        workers = launch.independent_workers(kind) if workers is None else check_int("workers", workers)

        def require_space(done: int) -> None:
            """The keys lie on disk twice while their shards are merged."""
            size = 2 * loaded.network.size[1]
            what = f"A datastore of {rows:,} keys ({rows * size / 1e6:,.1f} MB, and twice that while it is built)"
            store.require_space(root, (2 * rows - min(done * _SHARD_ROWS, rows)) * size + 8 * rows, what)

        if not store.is_result(root):
            require_space(0)
        inputs = {"the model": loaded.fingerprint, "the text": text.fingerprint}
        origin = {"model": loaded.cited, **text.origin}
        plan = store.Plan(KIND, VERSION, {"window": loaded.window, "stride": loaded.stride}, inputs, origin)
        with store.build(root, plan, overwrite=overwrite, assist=assist) as job:
            if job.needed:
                require_space(done := sum(job.is_done(launch.shard_name(shard)) for shard in range(shards)))
                here = loaded if min(workers, shards - done) == 1 else None  # Each other worker loads its own.
                options: dict[str, Any] = {"workers": workers, "device": kind}
                setup = partial(_setup, here, opened, tokens)
                launch.run_shards(job, shards, setup, description="Computing keys", **options)
                job.finish(partial(_merge, job, shards, loaded, text, tokens))
        folder, parameters = store.open_folder(root, KIND, VERSION), {"index": chosen.name, "recall": chosen.recall}
        plan = store.Plan(INDEX, VERSION, parameters, {"the keys": folder.fingerprint})
        with store.build(root / "index", plan, overwrite=overwrite, assist=assist) as job:
            if job.needed:
                build_into(job, chosen, partial(_database, folder), seed=0, workers=None)
        return cls.open(root)

    @classmethod
    def open(cls, path: store.StrPath) -> Datastore:
        """The datastore in the folder ``path``. It needs neither the model nor the corpus."""
        folder = store.open_folder(path, KIND, VERSION)
        if (folder.path / "index" / store.MANIFEST).exists():
            index = store.open_folder(folder.path / "index", INDEX, VERSION)
            if index.inputs["the keys"] == folder.fingerprint:
                return cls(folder, index)
        raise Damaged(f"The index of the datastore in {folder.path} is unfinished; run the same build again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Datastore, (self._folder, self._index)

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        index = self._index.summary.get("factory", self._index.parameters["index"])
        return f"Datastore(rows={len(self):_}, dim={self.keys.shape[1]}, index={index!r})"

    def summary(self) -> Any:
        """A table of its size, its index, and what it was made from."""
        index = self._index.summary
        facts = {"rows": len(self), "dim": self.keys.shape[1], "index": index.get("factory", "exact")}
        return store.summary_table(facts | {"recall@10": index.get("recall")} | store.describe(self._folder))

    def search(self, queries: Any, k: int = 1024, *, device: str = "cpu") -> tuple[np.ndarray, np.ndarray]:
        """The squared distances and the rows of the ``k`` keys nearest to each of ``queries``, nearest first.

        The distances are exact, also with a compressed index. A missing row is -1. Exact search runs on ``device``.
        """
        vectors = check_finite("queries", as_vectors("queries", queries, self.keys.shape[1]))
        if device not in self._searches:
            if store.open_folder(self._index.path).fingerprint != self.fingerprint:
                raise Conflict(f"{self.path} was rebuilt after it was opened; open it again.")
            index = as_index(self._index.parameters["index"], len(self))
            self._searches[device] = index.open(self._database, self._index.path, self._index.summary, device)
        scores, rows = self._searches[device](Queries(vectors), min(check_int("k", k), len(self)), Filter())
        return -scores, rows

    def _gives_first_keys(self, model: CausalModel) -> bool:
        count = min(_CHECKED_KEYS, min(self._folder.parameters["window"], model.window) - len(model.lead))
        ids = model.with_lead(self._tokens[int(self._rows.groups(np.asarray(0)))][:-1][:count])
        with evaluating(model.network.module):
            keys = Window(model, ids, 0, len(model.lead)).keys
        stored = self.keys[: len(keys)].astype(np.float32)
        return keys.shape == stored.shape and bool(np.linalg.norm(keys - stored) <= 0.01 * np.linalg.norm(stored))

    def check_model(self, model: CausalModel) -> None:
        """Refuse another model. The same weights in another form, such as transformers', must give the same keys."""
        if model.fingerprint != self._folder.inputs["the model"] and not (
            model.tokenizer.fingerprint == self.tokenizer.fingerprint
            and model.network.weight_sum == self._folder.summary["weight_sum"]
            and self._gives_first_keys(model)
        ):
            raise InvalidValue(
                f"{self.path} holds the keys of another model ({self.model}). {model.name} has other weights or "
                "settings, or another tokenizer; build a datastore with this model."
            )

    @property
    def documents(self) -> Documents:
        return self._tokens.documents(self.tokenizer)

    @cached_property
    def _datasets(self) -> tuple[list[str], np.ndarray]:
        sizes = self._folder.summary["datasets"]
        return list(sizes), np.cumsum([0, *sizes.values()])

    def passage(self, row: int, weight: float | None = None) -> Passage:
        """The text before a row's token, with that token as its continuation."""
        number, (names, edges) = int(self._rows.groups(np.asarray(row))), self._datasets
        tokens, place = self._tokens[number], row - int(self._rows.edges[number]) + 1
        pieces = self.tokenizer.pieces(tokens[max(place - _SHOWN_TOKENS, 0) : place + 1])
        dataset = int(np.searchsorted(edges, number, side="right")) - 1
        origin = names[dataset], number - int(edges[dataset])
        return Passage("".join(pieces[:-1]), self._titles[number], weight, pieces[-1], *origin)


def _setup(loaded: CausalModel | None, opened: Any, tokens: Tokenized, device: str) -> Any:
    return partial(_write_shard, loaded or opened(device), tokens)
