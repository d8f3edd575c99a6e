"""Sampling text with live retrieval, and tracing its spans to the neighbors that they were copied from."""

import numpy as np
import pandas as pd
from torch import Tensor

from workbench.database import ChunkDatabase, Search
from workbench.database.retrieved import Retrieved, retrieve
from workbench.errors import InvalidValue, check_int
from workbench.inference.live import search_chunks
from workbench.inference.networks import evaluating
from workbench.inference.readers import Neighbors, Reader
from workbench.inference.sampling import Sampler
from workbench.matching import SuffixIndex, Trace


def _longest_match(tokens: np.ndarray, others: np.ndarray) -> tuple[int, int, int]:
    """The length, row and offset of the longest start of ``tokens`` that a row of ``others`` holds."""
    padded = np.pad(others, ((0, 0), (0, len(tokens))), constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, len(tokens), axis=1)
    lengths = (windows == tokens).cumprod(-1).sum(-1)
    row, offset = np.unravel_index(lengths.argmax(), lengths.shape)
    return int(lengths[row, offset]), int(row), int(offset)


class Generation:
    """``text`` is the prompt and its continuation, and ``tokens`` their ids. ``neighbors`` holds the database ids,
    (chunk, neighbor), that each whole chunk retrieved; -1 is missing. A prompt shorter than a chunk is the first.

    ``spans`` cuts the continuation into runs. One that repeats at least ``min_run`` tokens of a neighbor that the
    model was reading names that ``chunk``, its ``title``, and the ``offset`` within it.
    """

    def __init__(
        self,
        database: ChunkDatabase,
        tokens: list[int],
        prompt_length: int,
        found: Retrieved,
        min_run: int,
        padding: int = 0,
    ) -> None:
        self.database, self._found, self.prompt_length, self._padding = database, found, prompt_length, padding
        self.tokens, self.neighbors = np.array(tokens, np.int64), found.ids
        self.text = database.tokenizer.decode(tokens)
        self.spans = self._trace(min_run)

    def _trace(self, min_run: int) -> pd.DataFrame:
        database, found, size = self.database, self._found, self.database.chunk_length
        others, pieces = np.where(found.mask, found.tokens, -1), database.tokenizer.pieces(self.tokens)
        spans: list[dict[str, object]] = []
        start = self.prompt_length
        while start < len(self.tokens):
            chunk = (self._padding + start) // size
            rest = self.tokens[start : (chunk + 1) * size - self._padding]
            length, slot, offset = _longest_match(rest, others[chunk - 1]) if chunk else (0, 0, 0)
            if length >= min_run:
                place = chunk - 1, slot
                title = database.train.title(int(found.dataset[place]), int(found.document[place]))
                spans.append({"start": start, "chunk": found.ids[place], "title": title, "offset": offset})
            elif not spans or "chunk" in spans[-1]:
                spans.append({"start": start})
            start += length if length >= min_run else 1
            spans[-1]["end"] = start
        table = pd.DataFrame(spans, columns=["start", "end", "text", "chunk", "title", "offset"])
        table["text"] = ["".join(pieces[start:end]) for start, end in zip(table["start"], table["end"], strict=True)]
        return table.astype({"start": int, "end": int, "text": str, "chunk": "Int64", "title": str, "offset": "Int64"})

    def trace(self, suffixes: SuffixIndex | None = None) -> Trace:
        """``suffixes.trace`` of the continuation. By default it searches all the training text of the Retro folder."""
        index = self.database.exact.indexes["train"] if suffixes is None else suffixes
        return index.trace("".join(self.spans["text"]))

    def __repr__(self) -> str:
        copied = self.spans.dropna(subset="chunk")
        count = len(self.tokens) - self.prompt_length
        return f"Generation(generated={count}, copied={int((copied['end'] - copied['start']).sum())})"

    def _repr_html_(self) -> str:
        from workbench.views.generation import generation_html

        return generation_html(self)


def generate(
    reader: Reader, search: Search, prompt: str, sampler: Sampler, num_neighbors: int | None, min_run: int
) -> Generation:
    if not isinstance(prompt, str):
        raise InvalidValue(f"prompt={prompt!r:.80} is not text; give a str.")
    database, size = reader.database, reader.chunk_length
    count, min_run = reader.neighbor_count(num_neighbors), check_int("min_run", min_run)
    given = database.tokenizer.encode(prompt)
    opening = given or [database.end_token]  # Without a prompt, the text starts as one does after another document.
    # Neighbors serve the tokens after a whole chunk, so hidden padding moves a short prompt to a chunk's end.
    padding = max(size - len(opening), 0)
    tokens, read = [database.end_token] * padding + opening, reader.predictor(len(opening) + sampler.max_tokens - 1)
    ids = np.full((1 if padding else 0, count), -1)
    if padding and prompt.strip():
        best = search([prompt], min(count, len(database)))[1]
        ids[:, : best.shape[1]] = best
    found = retrieve(database, ids)

    def predict(text: list[int]) -> Tensor:
        nonlocal found
        if len(new := np.array(text[len(found.ids) * size : len(text) // size * size]).reshape(-1, size)):
            ids = search_chunks(search, new, new != database.end_token, count)
            found = retrieve(database, np.concatenate([found.ids, ids]))
        return read(np.array(text), np.arange(len(text)) >= padding, Neighbors(found.tokens, found.mask))

    with evaluating(reader.network.module):
        tokens += sampler.continuation(predict, tokens, database.tokenizer, reader.network.end_ids)
    if not given:
        return Generation(database, tokens[size:], 0, retrieve(database, found.ids[1:]), min_run)
    return Generation(database, tokens[padding:], len(given), found, min_run, padding)
