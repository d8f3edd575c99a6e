"""The losses of one set of chunks under several conditions, and the tables that split them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from workbench import store
from workbench.errors import InvalidValue, check_bool, check_choice, check_float, check_int
from workbench.inference.intervals import resampled_totals, with_intervals
from workbench.inference.tables import Tables

Condition = tuple[str, Any]
"""A family and a member of it, such as ("condition", "off") or ("neighbors", 4)."""

KIND = "evaluation"
_ALPHAS = (0.125, 0.25, 0.5, 0.75, 1.0)
_OPTIONS = {"neighbors": "neighbor_counts", "retriever": "retrievers", "database_share": "database_shares"}


def _ranges(values: pd.Series, edges: list[Any]) -> pd.Series:
    """For each number or date, the range between ``edges`` that holds it. A time without a zone is in UTC."""
    try:
        if pd.api.types.is_numeric_dtype(values):
            numbers = values if pd.api.types.is_float_dtype(values) else values.astype(float)
            limits = sorted(set(map(float, edges)))
            places = np.searchsorted(np.array(limits, numbers.dtype), numbers, side="right")  # Rounded like the field.
            names = pd.IntervalIndex.from_breaks([-math.inf, *limits, math.inf], closed="left")
        else:
            times = pd.to_datetime(pd.Series(edges), utc=True, format="ISO8601").drop_duplicates().sort_values()
            places = times.searchsorted(pd.to_datetime(values, utc=True, format="ISO8601"), side="right")
            starts = [str(edges[position]) for position in times.index]
            names = pd.Index([f"before {starts[0]}", *(f"from {start}" for start in starts)])
    except (TypeError, ValueError, IndexError):
        raise InvalidValue(
            f"edges={edges!r:.80} cannot cut {values.name!r}; give numbers for a field of numbers, dates such as "
            "'2020-01-31' for a field of dates, or leave edges out."
        ) from None
    return pd.Series(pd.Categorical.from_codes(np.where(values.isna(), -1, places), names))


class Evaluation:
    """What ``retro.evaluate`` measured, on the chunks that follow a retrieval.

    Each table has ``loss`` in nats per token, ``perplexity``, ``bits_per_byte`` and ``gain``, and for each a 95%
    interval (``_low``, ``_high``) from a bootstrap over documents. ``gain`` is how far the loss lies below that of the
    control, which the column ``against`` names: by default the baseline if there is one, and otherwise whichever of
    "off" and "random" has the lower loss.

    Each row counts its ``documents``, ``chunks`` and ``tokens``. With fewer than 5 documents or 30 tokens it has no
    intervals, and as a part of the scored text no gain either. ``left_out`` lists the seen documents that were not
    scored, each with the reason. In every method, ``against`` names another control.

    ``neighbors`` has a row for each neighbor that was read: the ``sample_id`` and ``chunk_id`` of the scored chunk,
    and the database's ``chunk`` with its ``dataset``, ``document`` and ``title``. ``excluded`` lists the documents
    that ``exclude`` hid.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables, frames, facts = tables, tables.frames, tables.facts
        self._chunks, self.neighbors, self.left_out = frames["chunks"], frames["neighbors"], frames["left_out"]
        self._metadata = frames["metadata"].reindex(self._chunks.index)  # The kept fields of each chunk's document.
        self._mask, *losses = (
            column.to_numpy().reshape(len(self._chunks), -1) for _, column in frames["losses"].items()
        )
        # Like the mask, each condition's losses are (chunk, token).
        self._losses: dict[Condition, np.ndarray] = dict(zip(map(tuple, facts["conditions"]), losses, strict=True))
        self._baseline = facts["baseline"]  # Its name in tables, which says how its training differs from the model's.
        self.overlap_neighbors: int = facts["overlap_neighbors"]  # How many neighbors r(C) counts: at most ten.
        self.excluded: list[tuple[str, int]] = list(map(tuple, facts["excluded"]))
        self._data_key, self._database_chunks, self._seed = facts["data_key"], facts["database_chunks"], facts["seed"]
        self._documents = self._chunks.groupby(["dataset", "document"]).ngroup().to_numpy()

    @classmethod
    def open(cls, path: store.StrPath) -> Self:
        """The evaluation that was saved in the folder ``path``. It needs neither the model nor the database."""
        return cls(Tables.open(path, KIND))

    def save(self, out: store.StrPath, *, overwrite: bool = False) -> Path:
        """Write the evaluation to the folder ``out``. Another one there is replaced only with ``overwrite``."""
        return self._tables.save(out, overwrite)

    def __repr__(self) -> str:
        left_out = f", left_out={len(self.left_out):_} seen documents" if len(self.left_out) else ""
        excluded = f", excluded={len(self.excluded):_} database documents" if self.excluded else ""
        return f"Evaluation(chunks={len(self._chunks):_}, conditions={self._members('condition')}{left_out}{excluded})"

    def _members(self, family: str) -> list[Any]:
        if not (members := [member for kind, member in self._losses if kind == family]):
            raise InvalidValue(f"This evaluation varied no {family!r}; pass {_OPTIONS[family]}= to evaluate.")
        return members

    def _reference(self, against: str | None) -> Condition:
        known = self._members("condition")
        controls = ["baseline"] if "baseline" in known else [name for name in known if name != "on"]
        default = min(controls, key=lambda name: self._losses["condition", name].sum(dtype=np.float64))
        return "condition", check_choice("against", default if against is None else against, known)

    @property
    def chunks(self) -> pd.DataFrame:
        """A row for each scored chunk, with its mean loss under each condition.

        ``chunk_id`` and ``document`` are the scored chunk's own. It was predicted from the neighbors of the chunk
        before it, and ``read_overlap`` is the longest run that it shares with those. Kept fields come last.
        """
        losses = {
            f"loss_{name}": self._losses["condition", name].sum(1, np.float64) / self._chunks["tokens"]
            for name in self._members("condition")
        }
        table = self._chunks.assign(**losses)
        return table.merge(self._metadata, "left", left_index=True, right_index=True, suffixes=("", "_field"))

    def _table(self, family: str, against: str | None, scored: np.ndarray | None = None) -> pd.DataFrame:
        """A row for each member of the family, over the tokens that ``scored`` (chunk, token) picks."""
        members, scored = self._members(family), self._mask & (True if scored is None else scored)
        kept, tokens = scored.any(1), scored.sum(1)
        reference = self._reference(against)
        conditions = [reference, *((family, member) for member in members)]
        nats = [self._losses[condition].sum(1, np.float64, where=scored) for condition in conditions]
        sizes = self._chunks["bytes"].to_numpy() * tokens / self._mask.sum(1)
        values = np.stack([tokens, sizes, *nats], axis=1)[kept]
        totals = resampled_totals(self._documents[kept], values, self._seed)
        columns: dict[str, Any] = {
            "documents": len(np.unique(self._documents[kept])),
            "chunks": int(kept.sum()),
            "tokens": int(tokens.sum()),
            "against": self._baseline if reference[1] == "baseline" else reference[1],
        }
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            loss = totals[:, 3:] / totals[:, :1]
            metrics = {
                "loss": loss,
                "gain": totals[:, 2:3] / totals[:, :1] - loss,
                "perplexity": np.exp(loss),
                "bits_per_byte": totals[:, 3:] / totals[:, 1:2] / math.log(2),
            }
            columns |= with_intervals(metrics)
        return pd.DataFrame(columns, pd.Index(members, name=family))

    def _split(self, name: str, groups: Mapping[Any, np.ndarray], against: str | None) -> pd.DataFrame:
        tables = {label: self._table("condition", against, scored) for label, scored in groups.items()}
        table = pd.concat(tables, names=[name])
        return table.assign(gain=table["gain"].where(table["gain_low"].notna()))

    def summary(self, against: str | None = None) -> pd.DataFrame:
        """A row for each condition: retrieval "on", "off", "random" neighbors, and the "baseline".

        ``left_out`` counts the seen documents that were not scored.
        """
        return self._table("condition", against).assign(left_out=len(self.left_out))

    def by_next_overlap(self, edges: Sequence[int] | None = None, against: str | None = None) -> pd.DataFrame:
        """Split by the longest run that a chunk shares with the neighbors from which it was predicted.

        Each of ``edges`` starts a group; by default they are 8 and half a chunk.
        """
        size, runs = self._mask.shape[1], self._chunks["read_overlap"].to_numpy()[:, None]
        edges = (min(8, size // 2), size // 2) if edges is None else np.atleast_1d(edges).tolist()
        starts = sorted({0, *(edge for edge in (check_int("edges", edge, 0) for edge in edges) if edge <= size)})
        bounds = zip(starts, [*starts[1:], size + 1], strict=True)
        groups = {f"{low}-{high - 1}": (low <= runs) & (runs < high) for low, high in bounds}
        return self._split("next_overlap", groups, against)

    def by_overlap(self, alphas: Sequence[float] = _ALPHAS, against: str | None = None) -> pd.DataFrame:
        """Only the chunks whose overlap r(C) is at most each alpha. At a small alpha, a gain is not from copying.

        r(C) is the longest run that a chunk shares with its own ten nearest neighbors, over its length. A folder
        that stores fewer lets more chunks through; ``overlap_neighbors`` says how many were used. A chunk without
        neighbors of its own may be all copied, so it counts only at an alpha of 1.
        """
        ratios = self._chunks["overlap_ratio"].fillna(1).to_numpy()[:, None]
        limits = sorted({check_float("alphas", alpha, 0, 1) for alpha in np.atleast_1d(alphas).tolist()})
        return self._split("alpha", {alpha: ratios <= alpha for alpha in limits or [1.0]}, against)

    def by_dataset(self, against: str | None = None) -> pd.DataFrame:
        """Split by the datasets of a blend. The other tables count every token alike, whatever the blend's weights."""
        names = self._chunks["dataset"]
        return self._split("dataset", {name: (names == name).to_numpy()[:, None] for name in names.unique()}, against)

    def by_field(self, field: str, edges: Sequence[Any] | None = None, against: str | None = None) -> pd.DataFrame:
        """Split by a kept ``field`` of the scored chunk's document. Documents without a value form the last group.

        Each value is a group, or with ``edges`` each range of numbers or dates from one edge up to the next.
        """
        if field not in self._metadata:
            raise InvalidValue(
                f"The scored text has no field {field!r} (it has: {', '.join(self._metadata) or 'none'}); build its "
                "corpus with keep=."
            )
        values = self._metadata[field]
        if edges is not None:
            values = _ranges(values, np.atleast_1d(np.array(edges, object)).tolist())
        elif values.dtype == object:
            values = values.map(str, na_action="ignore")
        codes, labels = pd.factorize(values, sort=True)
        groups = {label: (codes == code)[:, None] for code, label in enumerate(labels.tolist())}
        return self._split(field, groups | ({"(none)": (codes < 0)[:, None]} if (codes < 0).any() else {}), against)

    def by_same_document(self, against: str | None = None) -> pd.DataFrame:
        """Split by whether a chunk continues the document that retrieved its neighbors, or opens another."""
        same = self._chunks["same_document"].to_numpy()[:, None]
        return self._split("same_document", {True: same, False: ~same}, against)

    def by_position(self, against: str | None = None) -> pd.DataFrame:
        """Split by a token's position in its chunk. Bytes are counted by the chunk, so it has no bits per byte."""
        positions = np.arange(self._mask.shape[1])
        table = self._split("position", {int(position): positions == position for position in positions}, against)
        return table.drop(columns=table.filter(like="bits_per_byte").columns)

    def by_neighbors(self, against: str | None = None) -> pd.DataFrame:
        """A row for each of the ``neighbor_counts``."""
        return self._table("neighbors", against)

    def by_retriever(self, against: str | None = None) -> pd.DataFrame:
        """A row for each of the ``retrievers``."""
        return self._table("retriever", against)

    def by_database_size(self, against: str | None = None) -> pd.DataFrame:
        """A row for each of the ``database_shares``, with the number of chunks that such a share has on average."""
        table = self._table("database_share", against)
        table.insert(0, "database_chunks", (table.index.to_numpy() * self._database_chunks).round().astype(int))
        return table

    def ranked(self, hurt: bool = False) -> pd.DataFrame:
        """Samples from the most helped down, or from the most ``hurt``: ``gain`` is "off" less "on".

        ``chunk_id`` is the chunk whose neighbors did the most, for the chunk after it. ``browser.show_chunks`` walks
        through this table.
        """
        sign = -1 if check_bool("hurt", hurt) else 1
        saved = (self._losses["condition", "off"] - self._losses["condition", "on"]).sum(1, np.float64)
        samples = self._chunks.assign(saved=sign * saved).groupby("sample_id")
        table = self._chunks.loc[samples["saved"].idxmax(), ["sample_id", "chunk_id"]]
        gain = sign * (samples["saved"].sum() / samples["tokens"].sum()).to_numpy()
        table = table.assign(chunk_id=table["chunk_id"] - 1, data_key=self._data_key, gain=gain, against="off")
        return table.sort_values("gain", ascending=sign < 0, kind="stable", ignore_index=True)

    def plot(
        self, by: str = "next_overlap", metric: str = "loss", ax: Any = None, *, against: str | None = None
    ) -> Any:
        """Draw a table with its intervals, and return the axes.

        ``by`` is "next_overlap", "overlap", "position", "neighbors", "retriever" or "database_size". ``metric`` is
        "loss", "gain", "perplexity" or "bits_per_byte", and ``ax`` the matplotlib axes to draw on. ``against``
        names the control, as for a table.
        """
        from workbench.views.evaluation_plots import plot_evaluation

        return plot_evaluation(self, by, metric, ax, against)
