"""``SuffixIndex``: the stored suffix array of a corpus, and the questions that it answers."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from workbench import launch, store
from workbench.corpus import Blend, Corpus, Tokenizer, as_blend
from workbench.corpus.blend import cite_text
from workbench.errors import Conflict, InvalidValue, check_int
from workbench.matching.building import ARRAYS, KIND, SHARD_TOKENS, VERSION, Indexing
from workbench.matching.contexts import Contexts, contexts_of, followers
from workbench.matching.hits import Hit, hit_table
from workbench.matching.phrases import Speller, Spelling
from workbench.matching.shard import Shard, as_stream
from workbench.matching.sources import BlendSource, check_corpora, describe_corpora, note_corpora
from workbench.matching.tracing import Trace

if TYPE_CHECKING:
    import pandas as pd

Query = str | Sequence[int] | np.ndarray


class SuffixIndex:
    """Finds any exact text in a corpus. Get one from ``SuffixIndex.build`` or ``SuffixIndex.open``.

    A query is a text or a sequence of token ids. Ids match as they are. A text is found whether or not a space precedes
    it, and also where a sign at its edge shares a token with the text around it. No match crosses a document's end.
    """

    def __init__(self, folder: store.Folder) -> None:
        self._folder, self.path = folder, folder.path
        self.datasets: list[str] = folder.parameters["datasets"]
        self.num_tokens: int = folder.summary["tokens"]
        self.vocab_size: int = folder.summary["vocab_size"]
        arrays, self._edges = list(map(folder.array, ARRAYS)), np.array(folder.array("edges"))
        self._titles, self._dtype = store.Strings(folder.path, "titles"), arrays[0].dtype
        # Reading ahead brings an index that fits into memory much sooner. For a larger one it would be wasted.
        if sum(array.nbytes for array in arrays) > psutil.virtual_memory().total / 2:
            store.expect_random_reads(*arrays)
        self.shards = [
            Shard(*(array[start:end] for array, start, end in zip(arrays, *pair, strict=True)))
            for pair in itertools.pairwise(self._edges)
        ]

    @classmethod
    def build(
        cls,
        corpus: Corpus | Blend,
        out: store.StrPath,
        workers: int | None = None,
        *,
        shard_tokens: int = SHARD_TOKENS,
        nodes: launch.Nodes | None = None,
        overwrite: bool = False,
    ) -> SuffixIndex:
        """Index a corpus into the folder ``out``. A finished index is reused, and an interrupted build resumes.

        Args:
            corpus: A corpus, a view of one, or a blend. Documents keep the numbers that they have in it.
            out: The folder for the index.
            workers: Processes to use; by default one per core. The result does not depend on it.
            shard_tokens: The tokens in one shard, which is the unit of parallel work, of memory and of resuming. A
                document is never cut. Larger shards make queries faster, and change no answer.
            nodes: Share the work with other machines that make the same call on a shared folder.
            overwrite: Replace an index in ``out`` that was built from other text or with other settings.
        """
        blend, root, nodes = as_blend(corpus), store.as_path("out", out), nodes or launch.Nodes()
        workers = None if workers is None else check_int("workers", workers)
        source, size = BlendSource(blend), check_int("shard_tokens", shard_tokens)
        inputs = {"the corpus": store.fingerprint([part.fingerprint for part in source.corpora])}
        corpora = describe_corpora(source.corpora, root)
        indexing = Indexing(source, blend.tokenizer, blend.vocab_size, inputs, cite_text("corpus", blend), size)
        indexing.build(root, workers, nodes, overwrite)
        if nodes.rank == 0:
            note_corpora(corpora, root, inputs)
        return cls(store.open_folder(root, KIND, VERSION))

    @classmethod
    def open(cls, path: store.StrPath) -> SuffixIndex:
        """Open the index in the folder ``path``. It is refused if its corpus has changed since it was built."""
        folder = store.open_folder(path, KIND, VERSION)
        check_corpora(folder)
        return cls(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.path, self.fingerprint)

    def __repr__(self) -> str:
        documents = self._folder.summary["documents"]
        return f"SuffixIndex(documents={documents:_}, tokens={self.num_tokens:_}, shards={len(self.shards):_})"

    @property
    def fingerprint(self) -> str:
        """A digest of the content. It does not change when the index is moved."""
        return self._folder.fingerprint

    def summary(self) -> pd.DataFrame:
        """The index's size, and what it was made from."""
        return store.summary_table(self._folder.summary | store.describe(self._folder), {"datasets": ["corpus"]})

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The corpus's tokenizer. Without one, only token ids can be searched for."""
        if "tokenizer.json" not in self._folder.files:
            return None
        _check_same(store.open_folder(self.path), self.fingerprint)
        return Tokenizer.load(self.path)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidValue(
                f"The index in {self.path} has no tokenizer, so it cannot read text; pass token ids, or build it from "
                "Corpus.open(path, tokenizer=...)."
            )
        return self.tokenizer

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.require_tokenizer())

    # ---- Queries

    def check_ids(self, ids: Any, name: str = "query") -> np.ndarray:
        """``ids`` as an array, if they are one sequence of ids from this index's vocabulary."""
        try:
            array = np.asarray(ids)
        except (ValueError, TypeError):
            array = np.empty(())
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InvalidValue(f"{name}={ids!r:.80} is not valid; give a text, or one sequence of token ids.")
        if array.size and not 0 <= array.min() <= array.max() < self.vocab_size:
            raise InvalidValue(
                f"{name} holds the id {array.min() if array.min() < 0 else array.max()}, which is outside the "
                f"vocabulary; give ids from 0 to {self.vocab_size - 1:,}, from the corpus's tokenizer."
            )
        return array.astype(np.int64)

    def _checked(self, query: Query) -> str | np.ndarray:
        checked = query if isinstance(query, str) else self.check_ids(query)
        if not len(checked.strip() if isinstance(checked, str) else checked):
            raise InvalidValue(f"query={query!r:.80} is empty; give some text, or at least one token id.")
        return checked

    def _bytes(self, ids: Sequence[int]) -> bytes:
        return np.array(ids, self._dtype).tobytes()

    def _matches(self, query: Query) -> Iterator[list[tuple[range, int]]]:
        """For each shard, the ranks of the suffixes that start with the query, and its length in tokens there."""
        if isinstance(checked := self._checked(query), str):
            spellings = list(self.speller.spellings(checked.strip(" ")))
        else:
            spellings = [Spelling((), tuple(checked.tolist()), ())]
        patterns = [
            ([self._bytes([t]) for t in before], self._bytes(ids), [self._bytes([t]) for t in after])
            for before, ids, after in spellings
            if -1 not in ids
        ]
        for shard in self.shards:
            found = []
            for before, middle, after in patterns:
                if len(before) > 1 and not shard.ranks(middle):
                    continue
                for stem in [first + middle for first in before] or [middle]:
                    if (ranks := shard.ranks(stem)) and after:
                        found += [(shard.ranks(stem + last, ranks), len(stem + last)) for last in after]
                    else:
                        found.append((ranks, len(stem)))
            # One spelling may start with another. Its ranks then lie within the other's, and count once.
            distinct: list[tuple[range, int]] = []
            for ranks, size in sorted((each for each in found if each[0]), key=lambda each: (each[0].start, each[1])):
                if not distinct or ranks.start >= distinct[-1][0].stop:
                    distinct.append((ranks, size // self._dtype.itemsize))
            yield distinct

    def count(self, query: Query) -> int:
        """How often ``query`` occurs, overlapping occurrences included."""
        return sum(len(ranks) for found in self._matches(query) for ranks, _ in found)

    def hits(self, query: Query, limit: int | None = 100) -> list[Hit]:
        """The rows of ``find``, as objects that also give their document's tokens."""
        wanted = self.num_tokens if limit is None else check_int("limit", limit)
        hits: list[Hit] = []
        for number, found in enumerate(self._matches(query)):
            if found:
                shard, places = self.shards[number], []
                for ranks, length in found:
                    positions, most = shard.suffixes[ranks.start : ranks.stop], min(len(ranks), wanted - len(hits))
                    places += [(position, length) for position in np.partition(positions, most - 1)[:most].tolist()]
                hits += itertools.starmap(partial(self.hit_at, number), sorted(places)[: wanted - len(hits)])
            if len(hits) == wanted:
                break
        return hits

    def hit_at(self, shard: int, position: int, length: int) -> Hit:
        """The ``length`` tokens from this position of this shard, as a hit."""
        part = self.shards[shard]
        row = part.document_row(position)
        dataset, document, start = part.documents[row].tolist()
        title = self._titles[int(self._edges[shard, 2]) + row]
        return Hit(self.datasets[dataset], document, title, position - start, length, part.text(row))

    def find(self, query: Query, limit: int | None = 100) -> pd.DataFrame:
        """A row for each of the first ``limit`` occurrences of ``query``, in the corpus's order. ``None`` lists all.

        ``offset`` is the number of tokens before the match in its document, and ``context`` is the text around it.
        """
        return hit_table(self.hits(query, limit), self.tokenizer)

    def longest_suffix(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """The longest end of ``ids`` that occurs with a token after it."""
        stream = as_stream([ids], self._dtype)[: len(ids)]

        def occurs(start: int) -> bool:
            return any(shard.ranks(stream[start:].tobytes(), continued=True) for shard in self.shards)

        return stream[bisect_left(range(len(ids)), True, key=occurs) :]

    def next_tokens(self, query: Query) -> pd.DataFrame:
        """The tokens that follow the longest suffix of ``query`` that occurs with a token after it, commonest first.

        ``context_length`` is that suffix's length in tokens. If it is 0, the counts are those of the whole corpus.
        """
        import pandas as pd

        checked = self._checked(query)
        spellings: Sequence[Any] = self.speller.plain(checked.strip(" ")) if isinstance(checked, str) else [checked]
        suffixes = list(map(self.longest_suffix, spellings))
        whole = [suffix for suffix, ids in zip(suffixes, spellings, strict=True) if len(suffix) == len(ids)]
        contexts = whole or [max(suffixes, key=len)]
        ids, counts = followers(self.shards, contexts)
        texts = self.speller.token_texts if self.tokenizer else []
        tokens = pd.Series([texts[token] if token < len(texts) else "" for token in ids.tolist()], dtype=str)
        length = min(map(len, contexts))
        return pd.DataFrame({"token_id": ids, "token": tokens, "count": counts, "context_length": length})

    def contexts(self, ids: Sequence[int] | np.ndarray) -> Contexts:
        """The ∞-gram's counts for every token of ``ids`` at once, as arrays.

        ``next_counts`` gives all that follows one of the contexts, and ``hits`` or ``find`` its places.
        """
        return contexts_of(self.shards, self.check_ids(ids, "ids"))

    def next_counts(self, context: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids and counts of ``next_tokens`` as arrays, for a ``context`` of ids, which may be empty."""
        return followers(self.shards, [self.longest_suffix(self.check_ids(context, "context"))])

    def trace(self, text: str, *, max_spans: int | None = None, max_documents: int = 10) -> Trace:
        """The rare spans of ``text`` that occur in the corpus, each with up to ``max_documents`` that hold it.

        The ``max_spans`` rarest are kept: by default, one for each 20 tokens of the text.
        """
        return Trace(self, text, max_spans, max_documents)

    def contamination(self, items: Any, min_tokens: int = 13) -> pd.DataFrame:
        """A row for each item, with the ``longest`` run of its tokens that occurs in the corpus.

        ``covered`` is the share of its ``tokens`` that lie in such runs of ``min_tokens`` or more. ``dataset``,
        ``document``, ``title`` and ``offset`` say where the longest run first occurs, and ``shared`` is its text.

        Args:
            items: Texts or sequences of ids, a ``Corpus``, ``Questions``, or the path of a file of items.
            min_tokens: The shortest run that counts for ``covered``.
        """
        from workbench.matching.contamination import contamination

        return contamination(self, items, check_int("min_tokens", min_tokens))


def _check_same(folder: store.Folder, fingerprint: str) -> store.Folder:
    if folder.fingerprint != fingerprint:
        raise Conflict(f"{folder.path} was rebuilt after this index was opened; open it again.")
    return folder


def _reopened(path: Path, fingerprint: str) -> SuffixIndex:
    return SuffixIndex(_check_same(store.open_folder(path, KIND, VERSION), fingerprint))
