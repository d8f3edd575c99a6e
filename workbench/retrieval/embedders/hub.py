"""A Hugging Face encoder, with the pooling, normalisation and prefixes that it was published with."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench import store
from workbench.corpus import Tokenizer
from workbench.errors import InvalidValue
from workbench.retrieval.embedders.base import Embedder, ModelEmbedder, Tokens
from workbench.store.hub import model_file, not_found

_POOLING_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "lasttoken": "lasttoken"}


class HubEmbedder(ModelEmbedder):
    type = "hub"

    def __init__(self, source: str, max_length: int | None = None) -> None:
        self._max_length = max_length
        self._local = Path(source).expanduser().is_dir()
        self.name = str(store.as_path("embedder", source)) if self._local else source
        if (config := model_file(self.name, "config.json")) is None:
            raise not_found("embedder", source, "embedder='tfidf', which needs no download")
        self._config = config
        self._model: Any = None

    @cached_property
    def fingerprint(self) -> str:
        cut = [] if self._max_length is None else [self._max_length]
        if not self._local:  # The cache names a snapshot by its commit.
            return store.fingerprint(self.name, self._config.parent.name, *cut)
        files = sorted(file for file in Path(self.name).rglob("*") if file.suffix in (".json", ".safetensors", ".bin"))
        return store.fingerprint([store.fingerprint_file(file) for file in files], *cut)

    def record(self) -> dict[str, Any]:
        return {**super().record(), "max_length": self._max_length}

    def _settings(self, name: str) -> Any:
        path = model_file(self.name, name)
        return store.read_json(path) if path else {}

    def on(self, device: str, folder: Path | None = None) -> Embedder:
        ready = copy.copy(self)
        ready._read_recipe()
        ready._load(device)
        return ready

    def _read_recipe(self) -> None:
        """Follow the sentence-transformers files. An encoder without them is mean-pooled and normalised."""
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in self._settings("modules.json")}
        pooling = self._settings(f"{modules['Pooling']}/config.json") if "Pooling" in modules else {}
        flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True and "mode_" in key]
        named = pooling.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags] or "mean"
        self._pooling = named if isinstance(named, str) else "+".join(named)
        unknown = set(modules) - {"Transformer", "Pooling", "Normalize"}
        if self._pooling not in _POOLING_FLAGS.values() or not pooling.get("include_prompt", True):
            unknown.add(f"{self._pooling} pooling")
        if unknown:
            raise InvalidValue(
                f"embedder={self.name!r} uses {', '.join(sorted(unknown))}, which the workbench does not apply; pass "
                f"embedder=SentenceTransformer({self.name!r}) instead."
            )
        self._normalize = "Normalize" in modules or not modules
        prompts = self._settings("config_sentence_transformers.json").get("prompts") or {}
        self._prefixes = (prompts.get("document") or prompts.get("passage") or "", prompts.get("query") or "")
        if not any(self._prefixes) and re.search(r"(^|-)e5-(small|base|large)(?!.*instruct)", Path(self.name).name):
            self._prefixes = ("passage: ", "query: ")  # E5 states them only in its model card.
        self._recipe = self._settings("sentence_bert_config.json")

    def _load(self, device: str) -> None:
        import torch
        import transformers

        from workbench.checkpoints.huggingface.read import _quietly, download
        from workbench.retrieval.embedders.packed import PackedBert

        folder = self.name if self._local else download(self.name)
        options = {"trust_remote_code": False}
        try:
            with _quietly():
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
                model, report = transformers.AutoModel.from_pretrained(
                    folder, dtype=torch.float32, output_loading_info=True, **options
                )
        except (OSError, ValueError) as error:
            raise InvalidValue(f"embedder={self.name!r} cannot be loaded as an encoder: {error}") from error
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
            raise InvalidValue(f"embedder={self.name!r} has no weights for {missing[0]}; pass a whole encoder.")
        limit = min(self._tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))
        if self._max_length and self._max_length > limit:
            raise InvalidValue(f"max_length={self._max_length} outruns the model's {limit} positions; shorten it.")
        self._length = self._max_length or self._recipe.get("max_seq_length") or limit
        self._device, self.pad_id = device, self._tokenizer.pad_token_id or 0
        model = model.eval().to(device, torch.float32 if device == "cpu" else torch.float16)
        self._packed = PackedBert(model) if device == "cpu" and PackedBert.suits(model) else None
        self._model = model if self._packed is None else None

    def _encode(self, texts: Sequence[str], queries: bool) -> Tokens:
        prepared = [(self._prefixes[queries] + text).strip() for text in texts]
        if self._recipe.get("do_lower_case"):
            prepared = [text.lower() for text in prepared]
        backend = self._tokenizer.backend_tokenizer
        backend.no_padding()
        backend.enable_truncation(self._length)
        encodings = backend.encode_batch_fast(prepared)
        self.truncated += sum(bool(encoding.overflowing) for encoding in encodings)
        return [encoding.ids or [self.pad_id] for encoding in encodings]

    def _forward(self, tokens: Tokens, queries: bool) -> Any:
        import torch

        if self._packed is not None:
            runs = self._packed(tokens)
            vectors = torch.cat([self._pool(run, run.new_ones(run.shape[:2], dtype=torch.bool)) for run in runs])
        else:
            ids, mask = self._padded(tokens)
            vectors = self._pool(self._model(input_ids=ids, attention_mask=mask.long())[0].float(), mask)
        return torch.nn.functional.normalize(vectors) if self._normalize else vectors

    def _pool(self, hidden: Any, mask: Any) -> Any:
        if self._pooling == "cls":
            return hidden[:, 0].clone()
        if self._pooling == "lasttoken":
            return hidden[range(len(hidden)), mask.sum(1) - 1]
        if self._pooling == "max":
            return hidden.masked_fill(~mask[..., None], -1e9).amax(1)
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    @cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.name)

    def tokenize(self, text: str) -> list[int]:
        return self._plain_tokenizer.encode(text)
