"""A bi-encoder of ours or Megatron's. Its context tower embeds blocks, and its query tower embeds queries."""

import copy
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from workbench import store
from workbench.checkpoints import as_biencoder, open_checkpoint
from workbench.corpus import ICTBlocks, Tokenizer
from workbench.corpus.encoding import Encoder
from workbench.corpus.ict import Frame
from workbench.errors import InvalidValue
from workbench.models import BiEncoder, ModelConfig, build_model
from workbench.retrieval.blocks import Blocks
from workbench.retrieval.embedders.base import Embedder, ModelEmbedder, Record, StoredFile, Tokens

_WEIGHTS = "biencoder.safetensors"
_LONGEST_WITHOUT_POSITIONS = 8192


def _open(source: Any) -> Any:
    """Open the checkpoint. A masked LM is used as one shared tower, with mean pooling and normalization."""
    opened = open_checkpoint(source)
    if opened.config.kind == "bert":
        opened = as_biencoder(opened, shared_towers=True, projection=0, pooling="mean", normalize=True)
    if opened.config.kind != "biencoder":
        raise InvalidValue(f"embedder={opened.path} holds a {opened.config.kind!r}; give a bi-encoder or a masked LM.")
    if opened.fresh:
        raise InvalidValue(
            f"embedder={opened.path} has no trained weights for {opened.fresh[0]}, so its vectors would be partly "
            "random; train it first, or pass the encoder itself."
        )
    return opened


def _vocabulary_of(path: Path | None, stored: Path | None, megatron: dict[str, Any]) -> Path:
    """The checkpoint's tokenizer. Megatron stores only the path that its vocabulary had, so that file is looked for."""
    named = Path(str(megatron.get("vocab_file") or "vocab.txt"))
    beside = [folder / name for folder in ((path, path.parent) if path else ()) for name in (named.name, "vocab.txt")]
    if found := stored or next((file for file in beside + [named] * named.is_absolute() if file.is_file()), None):
        return found
    raise InvalidValue(f"{path or 'This model'} holds no tokenizer; pass embedder=load_embedder(..., tokenizer=...).")


class BiEncoderEmbedder(ModelEmbedder):
    """A bi-encoder. Its weights are stored with the vectors, because a run deletes its older checkpoints."""

    type = "biencoder"

    def __init__(
        self, name: str, config: ModelConfig, weights: dict[str, Any] | StoredFile, tokenizer: Tokenizer, length: int
    ) -> None:
        self.name, self._config, self._weights, self._tokenizer, self._length = name, config, weights, tokenizer, length
        self._frame = Frame(tokenizer)
        self.pad_id = self._frame.pad
        self._towers: dict[str, Any] = {}

    @classmethod
    def open(cls, source: Any, tokenizer: Any, max_length: int | None) -> Self:
        """From a checkpoint, a run, or a loaded model."""
        origin: tuple[Any, ...]
        if isinstance(source, BiEncoder):
            name, config, origin = "bi-encoder", source.config, (*source.origin, {})
            weights = {key: value.detach().to("cpu", copy=True) for key, value in source.weights().items()}
        else:
            opened = _open(source)
            name, config = str(opened.path), opened.config.padded(1)
            origin = (opened.path, opened.tokenizer, opened.info.megatron)
            weights = {key: opened.tensor(key, config) for key in opened.specs}
        loaded = Tokenizer.load(_vocabulary_of(*origin) if tokenizer is None else tokenizer)
        if loaded.vocab_size > (rows := config.vocab_size or config.vocab_rows):
            raise InvalidValue(f"{loaded} has more tokens than the {rows:,} of {name}; pass the model's tokenizer.")
        positioned = config.tower == "transformer" and config.positions == "learned"
        limit = (positioned and config.max_positions) or _LONGEST_WITHOUT_POSITIONS
        if positioned and (max_length or 0) > limit:
            raise InvalidValue(f"max_length={max_length} outruns the model's {limit} positions; shorten it.")
        return cls(name, config, weights, loaded, max_length or limit)

    @classmethod
    def stored(cls, record: Record, folder: Path) -> Self:
        config, tokenizer = ModelConfig.from_dict(record["config"]), Tokenizer.load(folder)
        embedder = cls(record["name"], config, StoredFile(folder / _WEIGHTS), tokenizer, record["max_length"])
        embedder.fingerprint = record["fingerprint"]
        return embedder

    @cached_property
    def fingerprint(self) -> str:
        assert isinstance(self._weights, dict)
        weights = {name: store.fingerprint(tensor.float().numpy()) for name, tensor in self._weights.items()}
        return store.fingerprint(self._config.to_dict(), weights, self._tokenizer.fingerprint, self._length)

    def known_as(self, record: Record) -> Embedder:
        """The name is the checkpoint's path. The same weights under another path take the recorded name."""
        if record["fingerprint"] != self.fingerprint:
            return self
        same = copy.copy(self)
        same.name = record["name"]
        return same

    def record(self) -> Record:
        return {**super().record(), "max_length": self._length, "config": self._config.to_dict()}

    def save(self, folder: Path, sample: Callable[[], list[str]], seed: int) -> None:
        self._tokenizer.save(folder)
        if isinstance(self._weights, StoredFile):
            self._weights.read(partial(shutil.copyfile, dst=folder / _WEIGHTS))
        else:  # Two towers that start from one encoder share tensors. safetensors needs copies.
            save_file({name: tensor.contiguous().clone() for name, tensor in self._weights.items()}, folder / _WEIGHTS)

    def saved_in(self, folder: Path) -> Embedder:
        return self.stored(self.record(), folder)

    def load(self, device: str) -> None:
        self.device, self._towers = device, {}

    def _tower(self, name: str) -> Any:
        """The embedding function of the "query" or "context" tower, which is loaded on first use."""
        key = "shared" if self._config.shared_towers else name
        if key not in self._towers:
            with torch.device("meta"):
                model: Any = build_model(self._config)
            model.keep_tower(name)
            weights = self._weights.read(load_file) if isinstance(self._weights, StoredFile) else self._weights
            if not model.weights().keys() <= weights.keys():
                raise InvalidValue(f"This bi-encoder was loaded without its {name} tower; load it without tower=.")
            model.load_state_dict({tensor: weights[tensor] for tensor in model.weights()}, assign=True)
            half = self.device != "cpu" and self._config.tower == "transformer"
            self._towers[key] = model.eval().to(self.device, torch.float16 if half else torch.float32)
        return getattr(self._towers[key], f"embed_{name}")

    def _forward(self, ids: Any, mask: Any, queries: bool) -> Any:
        return self._tower("query" if queries else "context")(ids, mask)

    def _framed(self, titles: Sequence[Any] | None, texts: Sequence[Any]) -> Tokens:
        """The model's inputs: each title and text between the special tokens, cut to the model's length."""
        framed = [self._frame(*parts, self._length) for parts in zip(titles or [None] * len(texts), texts, strict=True)]
        self.truncated += sum(cut for _, cut in framed)
        return [ids for ids, _ in framed]

    def _split(self, texts: Sequence[str]) -> list[np.ndarray]:
        ids, lengths = Encoder(self._tokenizer, "tokenizers")(list(texts))
        return np.split(ids, np.cumsum(lengths)[:-1])

    def encode(self, texts: Sequence[str], queries: bool) -> Tokens:
        return self._framed(None, self._split(texts))

    def block_tokens(self, blocks: Blocks, rows: np.ndarray, queries: bool = False) -> Tokens:
        """A title is a separate input, as in training. ICT blocks of the same tokenizer are not tokenized again."""
        if isinstance(blocks, ICTBlocks) and blocks.tokenizer.fingerprint == self._tokenizer.fingerprint:
            parts = [(None, blocks.cloze(row)[1]) if queries else blocks.tokens(row)[:2] for row in rows]
            return self._framed(*zip(*parts, strict=True))
        if queries or (titles := blocks.titles(rows)) is None:
            return super().block_tokens(blocks, rows, queries)
        return self._framed(self._split(titles), self._split(blocks.texts(rows)))

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)
