"""The three kinds of stored corpus behind one reader: our folder, a Megatron prefix, and a headerless ``.bin``."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from workbench import store
from workbench.corpus.building import KIND, PREFIX, VERSION
from workbench.corpus.indexed import read_headerless, read_indexed
from workbench.corpus.tokenizer import Tokenizer
from workbench.errors import Conflict, InvalidValue, NotFound


class Storage:
    """Pickles as its path, so workers map the same files."""

    def __init__(self, path: Path, tokenizer: Tokenizer | None, expected: str | None = None) -> None:
        self.path, self._given = path, tokenizer
        self.folder: store.Folder | None = None
        self.prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
        if path.is_dir() and not Path(f"{path}.idx").exists():
            self._open_folder(path)
        elif self.prefix.name == PREFIX and store.is_result(path.parent):
            self._open_folder(path.parent)
        elif Path(f"{self.prefix}.idx").exists():
            self.dataset = read_indexed(self.prefix)
        elif path.suffix == ".bin" and path.is_file():
            if tokenizer is not None and tokenizer.vocab_size > 1 << 16:
                raise InvalidValue(
                    f"{path} has no .idx, so its tokens are uint16, which cannot hold this tokenizer's "
                    f"{tokenizer.vocab_size:,} ids; pass the tokenizer that wrote it."
                )
            self.dataset = read_headerless(path, "<u2", tokenizer.eod_id if tokenizer else None)
        elif path.exists():
            raise InvalidValue(f"{path} is no corpus folder, Megatron prefix or .bin; tokenize it with Corpus.build.")
        else:
            raise NotFound(f"Neither {path} nor {self.prefix}.idx exists; check the path, or build the corpus first.")
        if expected is not None and self.fingerprint != expected:
            raise Conflict(f"{path} was rebuilt after this corpus was opened; open it again.")

    def _open_folder(self, path: Path) -> None:
        self.folder = store.open_folder(path, KIND, VERSION)
        self.prefix = path / PREFIX
        self.dataset = read_indexed(self.prefix)
        self.documents = self.folder.array("documents")
        self.titles, self.files = store.Strings(path, "titles"), store.Strings(path, "files")
        self._tokenizer_file = (path / "tokenizer.json").read_bytes()
        if self._given is not None and self._given.fingerprint != Tokenizer.load(path).fingerprint:
            raise InvalidValue(f"{path} was built with another tokenizer, which it holds; leave tokenizer= out.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.path, self._given, self.fingerprint if self.folder else None)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.folder is None:
            return self._given
        if (self.folder.path / "tokenizer.json").read_bytes() != self._tokenizer_file:
            raise Conflict(f"{self.path} was rebuilt after this corpus was opened; open it again.")
        return Tokenizer.load(self.folder.path)

    @cached_property
    def fingerprint(self) -> str:
        if self.folder is not None:
            return store.fingerprint(self.folder.files)
        files = {self.dataset.path, Path(f"{self.prefix}.bin")}
        return store.fingerprint(sorted(map(store.fingerprint_file, files)), self._given and self._given.fingerprint)

    @property
    def grouped(self) -> bool:
        return self.folder is not None and self.folder.summary["grouped"]

    @cached_property
    def keys(self) -> np.ndarray:
        """Each document's hash: of its group, or else of its content."""
        if self.folder is not None:
            return np.asarray(self.documents["key"])
        tokens, spans = self.dataset.tokens, self.dataset.spans(np.arange(len(self.dataset)))
        hashes = (xxhash.xxh3_64_intdigest(tokens[start:end].data) for start, end in zip(*spans, strict=True))
        return np.fromiter(hashes, np.uint64, len(self.dataset))
