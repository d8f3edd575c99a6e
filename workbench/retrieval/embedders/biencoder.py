"""A bi-encoder of ours or Megatron's: blocks pass its context tower, and queries its query tower."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from workbench import store
from workbench.corpus import ICTBlocks, Tokenizer
from workbench.corpus.encoding import Encoder
from workbench.corpus.ict import Frame
from workbench.errors import InvalidValue
from workbench.retrieval.blocks import Blocks, titles_of
from workbench.retrieval.embedders.base import Embedder, ModelEmbedder, Tokens

_LONGEST_WITHOUT_POSITIONS = 8192


def _open(source: Any) -> Any:
    """The checkpoint. A masked LM serves as one tower, mean-pooled and normalised."""
    from workbench.checkpoints import as_biencoder, open_checkpoint

    opened = open_checkpoint(source)
    if opened.config.kind == "bert":
        return as_biencoder(opened, shared_towers=True, projection=0, pooling="mean", normalize=True)
    if opened.config.kind != "biencoder":
        raise InvalidValue(f"embedder={opened.path} holds a {opened.config.kind!r}; give a bi-encoder or a masked LM.")
    return opened


def _vocabulary_of(checkpoint: Any) -> Path:
    """Megatron stores no tokenizer, only the path that its vocabulary had."""
    named = Path(str(checkpoint.info.megatron.get("vocab_file") or "vocab.txt"))
    folders = (checkpoint.path, checkpoint.path.parent)
    beside = [folder / name for folder in folders for name in (named.name, "vocab.txt")] + [named] * named.is_absolute()
    if found := checkpoint.tokenizer or next((file for file in beside if file.is_file()), None):
        return found
    raise InvalidValue(
        f"{checkpoint.path} holds no tokenizer; put its vocab.txt there, or pass "
        "embedder=load_embedder(path, tokenizer=...)."
    )


class BiEncoderEmbedder(ModelEmbedder):
    type = "biencoder"

    def __init__(self, source: Any, tokenizer: Any = None, max_length: int | None = None) -> None:
        """``source`` is a checkpoint, a run, or a loaded model."""
        self._module = source if hasattr(source, "embed_context") else None
        self._checkpoint = cast(Any, None if self._module else _open(source))
        self._config = config = source.config if self._module else self._checkpoint.config
        self.name = "bi-encoder" if self._checkpoint is None else str(self._checkpoint.path)
        if self._module or not isinstance(source, str | Path):  # Nothing on disk could give it back.
            self.type = "own"
        if tokenizer is None and self._module:
            raise InvalidValue("A loaded model has no tokenizer; pass embedder=load_embedder(model, tokenizer=...).")
        self._tokenizer = Tokenizer.load(_vocabulary_of(self._checkpoint) if tokenizer is None else tokenizer)
        if self._tokenizer.vocab_size > (rows := config.vocab_size or config.vocab_rows):
            raise InvalidValue(
                f"{self._tokenizer} has more tokens than the {rows:,} of {self.name}; pass the model's tokenizer."
            )
        positioned = config.tower == "transformer" and config.positions == "learned"
        limit = config.max_positions if positioned else _LONGEST_WITHOUT_POSITIONS
        if positioned and (max_length or 0) > limit:
            raise InvalidValue(f"max_length={max_length} outruns the model's {limit} positions; shorten it.")
        self._length = max_length or limit
        self._frame = Frame(self._tokenizer)
        self.pad_id = self._frame.pad
        self._towers: dict[str, Any] = {}

    @cached_property
    def fingerprint(self) -> str:
        if self._module is None:
            weights = self._checkpoint.fingerprint()
        else:
            tensors = (tensor.detach().float().cpu().numpy() for tensor in self._module.weights().values())
            weights = store.fingerprint(self._config.to_dict(), *tensors)
        return store.fingerprint(weights, self._tokenizer.fingerprint, self._length)

    def record(self) -> dict[str, Any]:
        return {**super().record(), "max_length": self._length}

    def save(self, folder: Path, sample: Callable[[], list[str]], seed: int) -> None:
        self._tokenizer.save(folder)

    def on(self, device: str, folder: Path | None = None) -> Embedder:
        ready = copy.copy(self)
        ready._device, ready._towers = device, {}
        return ready

    def _tower(self, name: str) -> Any:
        """Each is loaded when it is first needed."""
        import torch

        from workbench.checkpoints import load_model

        key = "context" if self._config.shared_towers or self._module else name
        if key not in self._towers:
            model = copy.deepcopy(self._module) if self._module else load_model(self._checkpoint, tower=key)
            half = self._device != "cpu" and self._config.tower == "transformer"
            self._towers[key] = model.eval().to(self._device, torch.float16 if half else torch.float32)
        return getattr(self._towers[key], f"embed_{name}")

    def _forward(self, tokens: Tokens, queries: bool) -> Any:
        return self._tower("query" if queries else "context")(*self._padded(tokens))

    def _framed(self, titles: Sequence[Any] | None, texts: Sequence[Any]) -> Tokens:
        framed = [self._frame(*parts, self._length) for parts in zip(titles or [None] * len(texts), texts, strict=True)]
        self.truncated += sum(cut for _, cut in framed)
        return [ids for ids, _ in framed]

    def _split(self, texts: Sequence[str]) -> list[np.ndarray]:
        ids, lengths = Encoder(self._tokenizer, "tokenizers")(list(texts))
        return np.split(ids, np.cumsum(lengths)[:-1])

    def _encode(self, texts: Sequence[str], queries: bool) -> Tokens:
        return self._framed(None, self._split(texts))

    def block_tokens(self, blocks: Blocks, rows: np.ndarray, *, queries: bool = False) -> Tokens:
        if isinstance(blocks, ICTBlocks) and blocks.tokenizer.fingerprint == self._tokenizer.fingerprint:
            parts = [(None, blocks._cloze(row)[1]) if queries else blocks._tokens(row)[:2] for row in rows]
            return self._framed(*zip(*parts, strict=True))
        if queries or (titles := titles_of(blocks, rows)) is None:
            return super().block_tokens(blocks, rows, queries=queries)
        return self._framed(self._split(titles), self._split(blocks.texts(rows)))

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)
