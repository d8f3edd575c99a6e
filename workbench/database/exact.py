"""Finding exact text in the splits of a database, through a suffix index for each."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from workbench.database.resources import Resources
from workbench.errors import NotFound, WorkbenchError, check_int
from workbench.matching import SuffixIndex
from workbench.matching.building import Indexing
from workbench.matching.hits import Hit, hit_table
from workbench.matching.suffixes import Query

if TYPE_CHECKING:
    import pandas as pd

    from workbench.database.base import ChunkDatabase, Split

BUILT_UNASKED = 20_000_000  # The most tokens in a database that is indexed at the first search.


def index_name(split: str) -> str:
    return f"suffixes-{split}"


class Found(NamedTuple):
    """A hit in a split. It starts at token ``position`` of a sample; both are None if no sample holds it."""

    data_key: str
    hit: Hit
    sample_id: int | None
    position: int | None


def locate(split: Split, hit: Hit) -> Found:
    places = split.find_token(split.datasets.index(hit.dataset), hit.document, hit.offset)
    return Found(split.name, hit, *next(places, (None, None)))


class ExactSearch:
    """Nothing is opened or built before the first search."""

    def __init__(self, database: ChunkDatabase) -> None:
        self._database, self._indexes = database, dict[str, SuffixIndex]()

    def _indexing(self, split: Split) -> Indexing:
        tokenizer, origin = self._database.tokenizer, {"split": split.name, "folder": self._database.path.name}
        return Indexing(split, tokenizer, tokenizer.vocab_size, {"the text": split.text_fingerprint}, origin)

    def build(self, out: Path | None, resources: Resources) -> None:
        """Index every split into ``out``, or else beside the chunks, and search there from now on."""
        if (root := out or self._database.index_folder()) is None:
            raise NotFound(f"{self._database.path} is a Megatron directory, which is never written to; pass out=.")
        for name, split in self._database.splits.items():
            folder, indexing = root / index_name(name), self._indexing(split)
            if resources.overwrite or not indexing.is_built(folder):
                indexing.build(folder, resources.workers, resources.nodes, resources.overwrite or out is None)
        self._indexes = {name: SuffixIndex.open(root / index_name(name)) for name in self._database.splits}

    def _open(self) -> None:
        database, root = self._database, self._database.index_folder()
        elsewhere = "call retro.index_text(out) with a folder that you can write to"
        if (size := len(database) * database.chunk_length) > BUILT_UNASKED:
            splits = database.splits.items()
            if root and all(self._indexing(split).is_built(root / index_name(name)) for name, split in splits):
                return self.build(None, Resources(1))
            remedy = f"call retro.index_text() once, or {elsewhere}" if root else elsewhere
            raise NotFound(
                f"Exact search needs a suffix index, and {size:,} tokens are too many to wait for; {remedy}."
            )
        if root is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="workbench-suffixes-")
            return self.build(Path(self._scratch.name), Resources(1))
        try:
            self.build(None, Resources(1))
        except (WorkbenchError, OSError) as error:
            reason = str(error).partition(";")[0].rstrip(".")
            raise NotFound(f"Exact search needs a suffix index, which was not built ({reason}); {elsewhere}.") from None

    @property
    def indexes(self) -> dict[str, SuffixIndex]:
        if not self._indexes:
            self._open()
        return self._indexes

    def counts(self, query: Query) -> dict[str, int]:
        return {name: index.count(query) for name, index in self.indexes.items()}

    def find(self, query: Query, limit: int | None) -> list[Found]:
        """The splits share ``limit``, so that many hits in one do not hide those in another."""
        counts = self.counts(query)
        left = sum(counts.values()) if limit is None else check_int("limit", limit)
        for place, name in enumerate(sorted(counts, key=counts.__getitem__)):
            counts[name] = min(counts[name], -(-left // (len(counts) - place)))
            left -= counts[name]
        hits = ((name, hit) for name, count in counts.items() if count for hit in self.indexes[name].hits(query, count))
        return [locate(self._database.splits[name], hit) for name, hit in hits]

    def table(self, found: list[Found]) -> pd.DataFrame:
        import pandas as pd

        places = pd.DataFrame(found, columns=Found._fields).astype({"sample_id": "Int64", "position": "Int64"})
        return hit_table([each.hit for each in found], self._database.tokenizer).assign(
            data_key=places["data_key"].astype(str),
            sample_id=places["sample_id"],
            chunk_id=places["position"] // self._database.chunk_length,
        )
