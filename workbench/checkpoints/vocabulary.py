"""The true size of a vocabulary, which Megatron's checkpoints do not record."""

from __future__ import annotations

import json
import re
from pathlib import Path

from workbench.checkpoints.source import Source
from workbench.errors import InvalidValue, NotFound, check_int
from workbench.models import ModelConfig


def read_vocabulary(file: Path) -> dict[str, int]:
    """The ids in a ``vocab.json``, a ``tokenizer.json`` or a WordPiece ``vocab.txt``."""
    try:
        content = file.read_bytes()
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if file.suffix.lower() != ".json":  # Not splitlines: Unicode's other line breaks can be tokens.
            lines = re.split(r"\r\n?|\n", text.rstrip("\r\n \t"))
            ids = {line.strip(" \t"): number for number, line in enumerate(lines)} if text.strip() else {}
        elif isinstance((ids := json.loads(text)).get("model"), dict):
            from tokenizers import Tokenizer

            ids = Tokenizer.from_str(text).get_vocab()
        if not ids or not all(type(number) is int and number >= 0 for number in ids.values()):
            raise ValueError("it does not map tokens to ids")
    except OSError as error:
        raise NotFound(f"vocab_file={str(file)!r} cannot be read ({error.strerror}); check the path.") from None
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise InvalidValue(
            f"{file} is not a vocabulary ({error}); give a vocab.json, vocab.txt or tokenizer.json, or true_vocab_size."
        ) from None
    return ids


def _count(source: Source, file: Path) -> int:
    ids = read_vocabulary(file)
    size, args = max(ids.values()) + 1, source.info.megatron
    if file.suffix.lower() != ".json" and "vocab_extra_ids" in args:
        # Megatron's WordPiece tokenizer has appended these since April 2021, when it also gained this argument.
        size += len({"[BOS]", "[EOS]"} - ids.keys()) + check_int("vocab_extra_ids", args["vocab_extra_ids"] or 0, 0)
    return size


def with_vocabulary(source: Source, true_vocab_size: int | None, vocab_file: Path | None = None) -> ModelConfig:
    """The source's config, with the true size of its vocabulary if that is given or can be counted."""
    config = source.config
    size = None if true_vocab_size is None else check_int("true_vocab_size", true_vocab_size)
    if vocab_file is not None:
        counted = _count(source, vocab_file)
        if size not in (None, counted):
            raise InvalidValue(f"true_vocab_size={size}, but {vocab_file} gives {counted} tokens; pass only one.")
        size = counted
    if size is None or size == config.vocab_size:
        return config
    # A Hugging Face model may count padding rows in its vocab_size, so only there can a smaller size be true.
    if config.vocab_size and (source.format != "huggingface" or config.huggingface):
        raise InvalidValue(
            f"{source.path} records a vocabulary of {config.vocab_size:,} tokens, not {size:,}; leave the size out."
        )
    return config.replace(vocab_size=size, padded_vocab_size=config.vocab_rows)
