"""A ``tokenizers`` tokenizer together with the roles of its special tokens."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from workbench import store
from workbench._lazy import is_instance
from workbench.errors import InvalidValue, WorkbenchError, check_bool
from workbench.store.hub import model_folder
from workbench.store.pickles import RestrictedUnpickler

# The usual spellings of each special token, for tokenizers that do not declare it. Trained tokenizers use the first.
_ROLES = {
    "eos_token": ("<|endoftext|>", "</s>", "[SEP]", "<|end_of_text|>", "<eos>", "[EOS]", "<eod>", "[EOD]"),
    "bos_token": ("<|startoftext|>", "<s>", "[CLS]", "<bos>", "[BOS]"),
    "mask_token": ("<|mask|>", "<mask>", "[MASK]"),
    "pad_token": ("<|pad|>", "<pad>", "[PAD]"),
}
_USUAL_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_BERT_SETTINGS = {  # Their names in tokenizer_config.json, and in tokenizer.json.
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SYNONYMS = {"eos_token": "sep_token", "bos_token": "cls_token"}


class Tokenizer:
    """Turns text into ids and back, adding no special token. See ``Tokenizer.load`` and ``corpus.tokenizer``."""

    def __init__(self, backend: tokenizers.Tokenizer, declared: dict[str, Any] | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self._roles: dict[str, str] = {}
        declared = declared or {}
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        for role, spellings in _ROLES.items():
            usual = sorted(spellings, key=lambda token: token not in added)  # RoBERTa has a plain <|endoftext|> too.
            for token in (declared.get(role), declared.get(_SYNONYMS.get(role, role)), *usual):
                token = token.get("content") if isinstance(token, dict) else token
                if isinstance(token, str) and backend.token_to_id(token) is not None:
                    self._roles[role] = token
                    break
        ids = {role: int(backend.token_to_id(token)) for role, token in self._roles.items()}
        self.eod_id = ids.get("eos_token")
        self.bos_id = ids.get("bos_token")
        self.mask_id = ids.get("mask_token")
        self.pad_id = ids.get("pad_token")

    @classmethod
    def load(cls, source: Any) -> Tokenizer:
        """Load a tokenizer.

        ``source`` is a hub name, a folder, a ``tokenizer.json``, a WordPiece ``vocab.txt``, a BPE ``vocab.json`` beside
        its merges, a (vocabulary, merges) pair of files, nanoGPT's ``meta.pkl``, or an object of ``tokenizers`` or
        ``transformers``. The settings that transformers saves beside a vocabulary are applied.
        """
        if isinstance(source, Tokenizer):
            return source
        if isinstance(source, tokenizers.Tokenizer | tokenizers.implementations.BaseTokenizer):
            return cls(tokenizers.Tokenizer.from_str(source.to_str()))
        if is_instance(source, "transformers", "PreTrainedTokenizerFast"):
            return cls(tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str()), source.special_tokens_map)
        try:
            if isinstance(source, tuple | list) and len(source) == 2:
                return cls(_byte_pairs(Path(source[0]), Path(source[1])))
            if not isinstance(source, str | os.PathLike):
                raise InvalidValue(f"tokenizer={source!r} is not valid; give a hub name, a file or a folder.")
            path = Path(source).expanduser()
            return _from_file(path if path.is_file() else _file_of_model(str(path if path.is_dir() else source)))
        except WorkbenchError:
            raise
        except Exception as error:  # The library raises plain Exceptions.
            raise InvalidValue(f"tokenizer={source!r} cannot be read ({error}); check the files.") from error

    def save(self, folder: store.StrPath, *, overwrite: bool = False) -> None:
        """Write ``tokenizer.json`` and ``tokenizer_config.json``, which transformers reads too, into ``folder``.

        Another tokenizer's files are replaced only with ``overwrite``.
        """
        root, overwrite = store.as_path("folder", folder), check_bool("overwrite", overwrite)
        settings = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **self._roles}, indent=1) + "\n"
        files = {root / "tokenizer.json": self.serialized.encode(), root / "tokenizer_config.json": settings.encode()}
        for file, content in files.items():
            if not overwrite and file.exists() and file.read_bytes() != content:
                raise store.refuse_changed(root, [f"its {file.name} differs"], "a tokenizer")
        root.mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            with store.atomic_write(file) as temporary:
                temporary.write_bytes(content)

    @cached_property
    def vocab_size(self) -> int:
        """One more than the largest id."""
        return int(max(self.backend.get_vocab().values())) + 1

    @cached_property
    def special_ids(self) -> tuple[int, ...]:
        added = {index for index, token in self.backend.get_added_tokens_decoder().items() if token.special}
        return tuple(sorted(added | {self.backend.token_to_id(token) for token in self._roles.values()}))

    @cached_property
    def serialized(self) -> str:
        """The content of ``tokenizer.json``."""
        return str(self.backend.to_str())

    @cached_property
    def _tables_start(self) -> int:
        """Where the vocabulary and the merges start in ``serialized``. They come last, and are slow to parse."""
        return self.serialized.index(',"vocab":', self.serialized.index(',"model":{'))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """``serialized`` as a dict, without the vocabulary and the merges."""
        return dict(json.loads(self.serialized[: self._tables_start] + "}}"))

    @cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for tokenizers that give the same ids, whichever files they came from."""
        settings, tables = self.settings, self.serialized[self._tables_start :]
        size = self.backend.get_vocab_size(with_added_tokens=False)
        added = [(token["id"], token["content"]) for token in settings["added_tokens"] if token["id"] >= size]
        return store.fingerprint(tables.encode(), added, settings["normalizer"], settings["pre_tokenizer"], self.eod_id)

    def encode(self, text: str) -> list[int]:
        """The ids of ``text``, with no special token added."""
        try:
            return list(self.backend.encode(text, add_special_tokens=False).ids)
        except Exception as error:  # The library raises plain Exceptions.
            raise InvalidValue(f"{self} cannot encode {text!r:.200} ({error}); change the text.") from error

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of ``ids``. Special tokens are spelled out, and an incomplete character becomes U+FFFD."""
        return str(self.backend.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False))

    @cached_property
    def _token_bytes(self) -> np.ndarray | None:
        """For a byte-level tokenizer, the bytes of each id. An extra last entry is a NUL, which separates texts."""
        if not isinstance(self.backend.decoder, decoders.ByteLevel):
            return None
        # GPT-2's alphabet: printable bytes stand for themselves, and the others follow in order from U+0100.
        alphabet = sorted(map(ord, pre_tokenizers.ByteLevel.alphabet()))
        stand_ins = dict(zip((c for c in alphabet if c > 255), sorted(set(range(256)) - set(alphabet)), strict=True))
        table, letters = np.full(self.vocab_size + 1, b"", object), set(map(chr, alphabet))
        for token, index in self.backend.get_vocab().items():
            table[index] = token.translate(stand_ins).encode("latin-1") if letters >= set(token) else token.encode()
        table[-1] = b"\0"
        return table

    def decode_rows(self, rows: np.ndarray, lengths: np.ndarray) -> list[str]:
        """``decode`` of each row's first tokens, without a Python step for each row where the tokenizer allows."""
        if self._token_bytes is not None:
            ended = np.pad(rows.astype(np.int32), ((0, 0), (0, 1)), constant_values=-1)
            kept = (np.arange(ended.shape[1]) < lengths[:, None]) | (ended < 0)
            parts = np.array_split(ended[kept], 1 + ended.size // 4096)  # One long join is several times slower.
            joined = b"".join(b"".join(self._token_bytes.take(part).tolist()) for part in parts)
            texts = joined.decode(errors="replace").split("\0")[:-1]
            if len(texts) == len(rows):  # Otherwise a text holds a NUL of its own.
                return texts
        ids = [row[:length] for row, length in zip(rows.tolist(), lengths, strict=True)]
        return list(self.backend.decode_batch(ids, skip_special_tokens=False))

    def pieces(self, ids: Sequence[int] | np.ndarray) -> list[str]:
        """The text of each token in ``ids``. A character that spans several tokens belongs to the last of them."""
        tokens, stream = np.asarray(ids, np.int64).tolist(), decoders.DecodeStream(skip_special_tokens=False)
        try:
            pieces = [stream.step(self.backend, token) or "" for token in tokens]
        except Exception:  # Streaming fails for a decoder that changes text which it has already returned.
            return [self.decode([token]) for token in tokens]
        if pieces and not pieces[-1]:
            pieces[-1] = self.decode(tokens)[sum(map(len, pieces)) :]
        return pieces

    def __repr__(self) -> str:
        return f"Tokenizer({type(self.backend.model).__name__}, vocab_size={self.vocab_size:_})"


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Train a byte-level BPE with end, start, mask and padding tokens."""
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[usual[0] for usual in _ROLES.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend)


def _file_of_model(source: str) -> Path:
    """The file that holds the tokenizer of a folder or a hub model."""
    offline = "tokenizer=None to train one on the text"
    folder = model_folder(source, ["tokenizer"], parameter="tokenizer", offline=offline)
    usual = [folder / name for name in _USUAL_FILES if (folder / name).is_file()]
    found = usual[:1] or [*folder.glob("*vocab.json"), *folder.glob("*vocab.txt")]
    if len(found) != 1:
        raise InvalidValue(f"{source} holds no tokenizer.json, and {len(found)} vocabulary files; pass the one to use.")
    return found[0]


def _from_file(path: Path) -> Tokenizer:
    if path.suffix == ".pkl":
        return Tokenizer(_characters(path))
    beside = [path.with_name(name) for name in _SETTINGS_FILES if path.name in _USUAL_FILES]
    found = {file.name: dict(store.read_json(file)) for file in beside if file.is_file()}
    config, special, added = (found.get(name, {}) for name in _SETTINGS_FILES)
    if "added_tokens_decoder" in config:  # It replaces the two older files.
        special, added = {}, {token["content"]: int(index) for index, token in config["added_tokens_decoder"].items()}
    if path.suffix.lower() == ".json" and re.search(r'"model"\s*:\s*\{', text := store.read_text(path)):
        whole = Tokenizer(tokenizers.Tokenizer.from_str(text), config | special)
        return _with_settings(path, config, added) if _is_overridden(whole, config, added) else whole
    merges = path.with_name(path.stem.replace("vocab", "merges") + ".txt")
    if found and (path.suffix == ".txt" or merges.is_file()):
        return _with_settings(path, config, added)
    return Tokenizer(_byte_pairs(path, merges) if path.suffix.lower() == ".json" else word_pieces(path))


def _is_overridden(whole: Tokenizer, config: dict[str, Any], added: dict[str, int]) -> bool:
    """Whether the settings beside a ``tokenizer.json`` say something else than it does."""
    if not added and config.keys().isdisjoint([*_BERT_SETTINGS, "add_prefix_space"]):
        return False
    normalizer, splitter = (whole.settings[step] or {} for step in ("normalizer", "pre_tokenizer"))
    own: dict[str, Any] = {}
    if normalizer.get("type") == "BertNormalizer":
        own |= {name: normalizer[stored] for name, stored in _BERT_SETTINGS.items()}
    if splitter.get("type") == "ByteLevel":
        own["add_prefix_space"] = splitter["add_prefix_space"]
    changed = any(config.get(name) not in (None, value) for name, value in own.items())
    return changed or None in map(whole.backend.token_to_id, added)


def _with_settings(path: Path, config: dict[str, Any], added: dict[str, int]) -> Tokenizer:
    """Let transformers read the files, because what a setting means depends on the tokenizer's class there."""
    import transformers

    vocabulary, model = store.read_vocabulary(path), path.with_name("config.json")
    named = config.get("tokenizer_class") or (model.is_file() and store.read_json(model).get("model_type"))
    reader: Any
    if named and named not in ("PreTrainedTokenizerFast", "TokenizersBackend"):
        reader = transformers.AutoTokenizer
    elif path.name == "tokenizer.json":
        reader = transformers.PreTrainedTokenizerFast
    elif path.name == "vocab.txt":
        reader = transformers.BertTokenizer
    else:
        reader = transformers.RobertaTokenizer if {"<s>", "</s>"} <= vocabulary.keys() else transformers.GPT2Tokenizer
    with tempfile.TemporaryDirectory() as folder:  # The copies are plain UTF-8, with no other vocabulary beside them.
        for file in (path, model, *map(path.with_name, ("merges.txt", *_SETTINGS_FILES))):
            if file.is_file():
                Path(folder, file.name).write_bytes(store.read_text(file).encode())
        loaded = reader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    if not isinstance(loaded, transformers.PreTrainedTokenizerFast):
        raise InvalidValue(
            f"{path} belongs to a {type(loaded).__name__}, which has steps that the tokenizers library lacks; pass "
            "a tokenizer.json, or tokenize the text yourself and open the ids with Corpus.open."
        )
    tokenizer = Tokenizer.load(loaded)
    if tokenizer.vocab_size <= max(vocabulary.values()):
        raise InvalidValue(f"The settings beside {path} name {named}, which does not read that file; correct them.")
    for token, index in added.items():
        if (given := tokenizer.backend.token_to_id(token)) != index:
            raise InvalidValue(
                f"The settings beside {path} give the added token {token!r} id {index}, and this vocabulary gives it "
                f"{given}; use the files that were saved together."
            )
    return tokenizer


def _characters(path: Path) -> tokenizers.Tokenizer:
    """The tokenizer in nanoGPT's ``meta.pkl``, which is read as plain data."""
    with path.open("rb") as file:
        meta = RestrictedUnpickler(file, path, lambda name: None).load()
    ids = meta.get("stoi") if isinstance(meta, dict) else None
    if not ids or not all(isinstance(character, str) and len(character) == 1 for character in ids):
        raise InvalidValue(f"{path} has no 'stoi' that maps characters to ids, as nanoGPT's has; pass another file.")
    # The unknown token has no id, so that an unknown character is an error and is not dropped.
    backend = tokenizers.Tokenizer(models.BPE(ids, [], unk_token="for a character that meta.pkl lacks"))
    backend.decoder = decoders.Fuse()
    return backend


def _byte_level(model: Any) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _byte_pairs(vocabulary: Path, merges: Path) -> tokenizers.Tokenizer:
    if not merges.is_file():
        raise InvalidValue(f"{vocabulary} needs its merges, and {merges} is missing; pass tokenizer=(vocab, merges).")
    lines = [line for line in store.read_text(merges).split("\n") if line and not line.startswith("#version")]
    backend = _byte_level(models.BPE(store.read_vocabulary(vocabulary), [tuple(line.split(" ")) for line in lines]))
    known = ([token for token in usual if backend.token_to_id(token) is not None] for usual in _ROLES.values())
    backend.add_special_tokens([min(tokens, key=backend.token_to_id) for tokens in known if tokens])
    return backend


def word_pieces(path: Path, lowercase: bool | None = None) -> tokenizers.Tokenizer:
    """BERT's tokenizer. As in Megatron, a literal ``[SEP]`` in text is ordinary text."""
    # Trailing whitespace is dropped as the library's own reader drops it, which keeps stored fingerprints valid.
    in_order = sorted(store.read_vocabulary(path).items(), key=lambda item: item[1])
    vocabulary = {token.rstrip(): number for token, number in in_order}
    if "[UNK]" not in vocabulary:
        raise InvalidValue(f"{path} has no [UNK] line, so it is no WordPiece vocabulary; pass another file.")
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    if lowercase is None:
        lowercase = all(token == token.lower() for token in vocabulary if token.isascii() and token.isalpha())
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    if "[SEP]" in vocabulary and "[CLS]" in vocabulary:
        backend.post_processor = processors.BertProcessing(*((name, vocabulary[name]) for name in ("[SEP]", "[CLS]")))
    return backend
