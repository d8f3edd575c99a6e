"""The ∞-gram (arXiv 2401.17377): the tokens that follow the text's longest match in a corpus vote on the next one."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench import store
from workbench.corpus import Tokenizer
from workbench.corpus.duplicates import Documents
from workbench.errors import InvalidValue, check_float
from workbench.matching import SuffixIndex
from workbench.matching.shard import Shard
from workbench.scoring.method import Evidence, Method, Passage, Prediction, Readable, losses_of
from workbench.scoring.mixing import WEIGHTS, RandomVotes, Votes, mixed_losses, token_sample
from workbench.scoring.model import CausalModel, Window
from workbench.scoring.text import Text

_LONGEST_MATCH, _LONGEST_RETOKENIZED, _SHOWN_TOKENS = 1000, 64, 24
_REMEMBERED_CONTEXTS = 4096


class _Match(NamedTuple):
    context: tuple[int, ...]  # In the index's tokens, like the followers.
    followers: np.ndarray
    counts: np.ndarray
    tokens: np.ndarray  # The model's token for each follower.


class _Counts:
    """What follows a context in the index, as tokens of a model's tokenizer."""

    def __init__(self, suffixes: SuffixIndex, tokenizer: Tokenizer) -> None:
        self._suffixes, self._theirs, self._ours = suffixes, suffixes.tokenizer or tokenizer, tokenizer
        self._same = self._theirs.fingerprint == tokenizer.fingerprint
        self._match = functools.lru_cache(_REMEMBERED_CONTEXTS)(self._read_match)
        self._token = functools.cache(self._first_token)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Counts, (self._suffixes, self._ours)

    def _first_token(self, follower: int) -> int:
        """The first of the model's tokens for the text of one of the index's, or -1."""
        if follower == self._theirs.eod_id:
            return -1 if self._ours.eod_id is None else self._ours.eod_id
        # After a line end, no tokenizer adds or removes a space as it may at the start of a text.
        text, line = self._theirs.pieces([*self._theirs.encode("a"), follower])[-1], self._ours.encode("\n")
        joined = self._ours.encode(f"\n{text}")
        tokens = joined[len(line) :] if joined[: len(line)] == line else self._ours.encode(text)
        return tokens[0] if tokens and "\ufffd" not in text else -1

    def translated(self, followers: np.ndarray) -> np.ndarray:
        return followers if self._same else np.array(list(map(self._token, followers.tolist())), np.int64)

    def _read_match(self, context: tuple[int, ...]) -> _Match:
        followers, counts = self._suffixes.next_counts(np.array(context, np.int64))
        known = (tokens := self.translated(followers)) >= 0
        return _Match(context, followers[known], counts[known], tokens[known])

    def _contexts(self, ids: np.ndarray, count: int) -> list[tuple[int, ...]]:
        """The longest match that ends at each of the last ``count`` of these tokens."""
        # An index without a tokenizer knows only the ids up to its largest, and no match crosses another.
        parts = np.split(ids, np.flatnonzero(ids >= self._suffixes.vocab_size) + 1)
        known = (part[part < self._suffixes.vocab_size] for part in parts)
        every = np.concatenate([self._suffixes.contexts(np.append(part, 0)).lengths for part in known])
        lengths = every[-count:].clip(max=_LONGEST_MATCH).tolist()
        return [tuple(ids[end - length : end].tolist()) for end, length in enumerate(lengths, len(ids) - count + 1)]

    def matches(self, window: Window) -> list[_Match]:
        text, lead = window.text, window.lead
        if self._same:
            contexts = self._contexts(text[max(window.first - _LONGEST_MATCH, lead) :], len(window.rows))
        else:
            ends = (self._ours.decode(text[max(row - _LONGEST_RETOKENIZED, lead) : row + 1]) for row in window.rows)
            contexts = [tuple(self._suffixes.longest_suffix(self._theirs.encode(end)).tolist()) for end in ends]
        return list(map(self._match, contexts))

    def evidence(self, match: _Match, target: int) -> tuple[Passage, ...]:
        """The first place where the token that came follows the match, or else where the commonest one does."""
        if not match.context or not len(match.tokens):
            return ()
        chosen = int(np.argmax(match.tokens == target))
        (hit,) = self._suffixes.hits([*match.context, int(match.followers[chosen])], 1)
        end = hit.offset + hit.length
        *before, after = self._theirs.pieces(hit.tokens[max(end - 1 - _SHOWN_TOKENS, 0) : end])
        count, total = int(match.counts[chosen]), int(match.counts.sum())
        note = f"{count:,} of {total:,} matches of {len(match.context):,} token{'s' * (len(match.context) > 1)}"
        return (Passage("".join(before), hit.title, count / total, after, hit.dataset, hit.document, note),)


def _documents(shard: Shard) -> Documents:
    starts = shard.documents["start"].astype(np.int64)
    ends = np.append(starts[1:] - 1, starts[-1] + len(shard.text(len(starts) - 1)))
    return Documents(shard.tokens, range(len(starts)), lambda rows: (starts[rows], ends[rows]), -1)


class InfiniGram(Method):
    """Mixes the model with the counts of the tokens that follow the text's longest match in a corpus.

    Args:
        suffixes: A ``SuffixIndex``. One of another tokenizer is matched as text, which finds less.
        weight: The share of the probability that the counts decide. ``tune`` chooses it.
        sparse_weight: The share where only one token ever follows the match. By default it is ``weight``, and ``tune``
            chooses it too.
    """

    def __init__(self, suffixes: SuffixIndex, weight: float = 0.1, sparse_weight: float | None = None) -> None:
        if not isinstance(suffixes, SuffixIndex):
            raise InvalidValue(
                f"suffixes={suffixes!r:.80} is not valid; give an index from wb.SuffixIndex.build or open."
            )
        self._suffixes = suffixes
        self.weight, self.tokenizer = check_float("weight", weight, 0, 1), self._suffixes.tokenizer
        self.sparse_weight = check_float("sparse_weight", weight if sparse_weight is None else sparse_weight, 0, 1)
        self.grid = {"weight": WEIGHTS, "sparse_weight": WEIGHTS}
        self._by_tokenizer: dict[str, _Counts] = {}

    @property
    def fingerprint(self) -> str:
        return store.fingerprint(repr(self), self._suffixes.fingerprint)

    def readable(self, model: CausalModel, scored: Text) -> Iterator[Readable]:
        yield Readable(self.tokenizer or model.tokenizer, map(_documents, self._suffixes.shards))

    def control(self, model: CausalModel) -> Method:
        shards, total = self._suffixes.shards, self._suffixes.num_tokens
        drawn = [shard.tokens[token_sample(shard.suffixes, total)] for shard in shards]
        ids, places = np.unique(np.concatenate(drawn).astype(np.int64), return_inverse=True)
        tokens = self._counts(model).translated(ids)[places]
        return RandomVotes(tokens[tokens >= 0], self.weight)

    def check(self, model: CausalModel) -> None:
        if self.tokenizer is None and self._suffixes.vocab_size > model.tokenizer.vocab_size:
            raise InvalidValue(
                f"The index in {self._suffixes.path} has no tokenizer, and holds ids that {model.tokenizer} lacks; "
                "build it from Corpus.open(path, tokenizer=...)."
            )

    def _counts(self, model: CausalModel) -> _Counts:
        if (key := model.tokenizer.fingerprint) not in self._by_tokenizer:
            self._by_tokenizer[key] = _Counts(self._suffixes, model.tokenizer)
        return self._by_tokenizer[key]

    def _votes(self, window: Window) -> tuple[list[_Match], Votes, np.ndarray]:
        """Each row's match, the votes, and how many different tokens follow each match."""
        matches = self._counts(window.model).matches(window)
        sizes, tokens = np.array([len(each.tokens) for each in matches]), [each.tokens for each in matches]
        shares = np.concatenate([each.counts / each.counts.sum() for each in matches])
        return matches, Votes(np.arange(len(sizes)).repeat(sizes), np.concatenate(tokens), shares), sizes

    def predict(self, window: Window) -> Prediction:
        matches, votes, sizes = self._votes(window)
        weights = np.select([sizes == 1, sizes > 1], [self.sparse_weight, self.weight])

        def evidence(targets: np.ndarray) -> Evidence:
            return list(map(self._counts(window.model).evidence, matches, targets.tolist()))

        return Prediction(votes.mixed_into(window.log_probs, weights), evidence)

    def trial_losses(self, window: Window, targets: np.ndarray) -> np.ndarray:
        _, votes, sizes = self._votes(window)
        own, voted = losses_of(window.log_probs, targets), votes.for_targets(targets)
        dense, sparse = (
            mixed_losses(own[rows], voted[rows], np.array(self.grid[name], float)[:, None]).sum(-1)
            for name, rows in (("weight", sizes > 1), ("sparse_weight", sizes == 1))
        )
        return np.asarray(dense[:, None] + sparse + own[sizes == 0].sum())
