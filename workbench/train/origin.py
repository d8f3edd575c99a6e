"""What a run starts from: its model, and the history that it inherits from a checkpoint and adds to."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench import store
from workbench.checkpoints import Source
from workbench.checkpoints.files import GENERATION, read_settings, tokenizer_files
from workbench.checkpoints.history import History, Training
from workbench.corpus import Blend, Corpus, ICTBlocks, Tokenizer
from workbench.database import HasDatabase
from workbench.database.agreement import known_tokenizer, same_ids
from workbench.errors import InvalidValue
from workbench.models import ModelConfig
from workbench.store.files import to_json
from workbench.train.objective import LeftOut, Objective, Task

_ADJUSTABLE = (
    *("dropout", "attention_dropout", "vocab_size", "num_neighbors"),
    *("max_positions", "rope_theta", "rope_scaling"),
)
_LEAKS = {
    "train": "training documents that nearly copy a validation document",
    "valid": "validation documents that are in a training text, or nearly so",
}


def adjusted(model: ModelConfig, settings: Mapping[str, Any], trained: bool) -> ModelConfig:
    """The model with the user's ``model_settings`` applied."""
    if settings and model.huggingface is not None:
        raise InvalidValue(
            "model_settings cannot change a model that transformers runs; edit a copy of its config.json."
        )
    if trained and (fixed := [name for name in settings if name not in _ADJUSTABLE]):
        raise InvalidValue(
            f"model_settings cannot change {fixed[0]!r} of trained weights; only {', '.join(_ADJUSTABLE)}."
        )
    if "vocab_size" in settings:
        model = model.replace(padded_vocab_size=None)
    return model.replace(**settings)


def completed(objective: Objective, trained_with: Tokenizer | None) -> ModelConfig:
    """Check that the objective's model fits the data, and fill in its vocabulary size and number of positions."""
    model, tokenizer = objective.model, objective.tokenizer
    if trained_with is not None and tokenizer is not None and not same_ids(trained_with, tokenizer):
        raise InvalidValue(
            f"The model was trained with {trained_with}, and the data holds the ids of another, {tokenizer}; "
            "build the corpus with the model's tokenizer."
        )
    limit = model.vocab_size or model.padded_vocab_size
    if limit is not None and objective.vocab_size > limit:
        raise InvalidValue(
            f"The data has a vocabulary of {objective.vocab_size:,}, and the model only {limit:,}; build the corpus "
            f"with the model's tokenizer, or pass model_settings={{'vocab_size': {objective.vocab_size}}}."
        )
    if model.vocab_size is None:
        # Without a tokenizer, the data may simply not use the last of a trained model's rows.
        model = model.replace(vocab_size=limit if limit and tokenizer is None else objective.vocab_size)
    model.check_window(objective.seq_length)
    if model.positions != "learned":
        return model
    if model.max_positions is None:
        return model if model.huggingface is not None else model.replace(max_positions=objective.seq_length)
    if objective.seq_length > model.max_positions:
        extend = f", or extend its table with model_settings={{'max_positions': {objective.seq_length}}}"
        raise InvalidValue(
            f"seq_length={objective.seq_length} outruns the model's {model.max_positions} positions; shorten it"
            f"{'' if model.huggingface else extend}."
        )
    return model


def text_files(tokenizer: Tokenizer | None, start: Source | None) -> dict[str, bytes]:
    """The files for each checkpoint: the tokenizer, and the chat template and generation settings of ``start``."""
    files = {file.name: file for file in tokenizer_files(start.tokenizer or start.root)} if start else {}
    own = known_tokenizer(start.tokenizer) if start and "tokenizer.json" in files else None
    if tokenizer is None or (own and own.fingerprint == tokenizer.fingerprint):
        return {name: file.read_bytes() for name, file in files.items()}
    with tempfile.TemporaryDirectory() as folder:  # The data's tokenizer differs, as when it has added tokens.
        tokenizer.save(folder)
        if (settings := files.get("tokenizer_config.json")) and "chat_template" in (theirs := read_settings(settings)):
            saved = Path(folder, settings.name)
            store.write_json(saved, read_settings(saved) | {"chat_template": theirs["chat_template"]})
        kept = [files[name] for name in files.keys() & {GENERATION, "chat_template.jinja"}]
        return {file.name: file.read_bytes() for file in (*kept, *Path(folder).iterdir())}


def _cite_data(label: str, data: Any) -> dict[str, Any]:
    if isinstance(data, Blend):
        entries: dict[str, Any] = {label: " + ".join(f"{w:.3g} {name}" for name, (_, w) in data.parts.items())}
        for name, (corpus, _) in data.parts.items():
            entries |= _cite_data(f"{label}.{name}", corpus)
        return entries
    if isinstance(data, HasDatabase):
        return {label: store.cite(data.database.path)}
    corpus = data.corpus if isinstance(data, ICTBlocks) else data
    if isinstance(corpus, Corpus):
        return {label: store.cite(corpus.storage.folder or corpus.path), f"{label}.documents used": len(corpus)}
    return {label: f"a {type(data).__name__}"}  # Only the user's own objective can read it.


def in_words(task: Task, objective: Objective, source: Source | None, resumed: Source | None) -> dict[str, Any]:
    """The origin for a run's manifest. ``source`` has its starting weights, and ``resumed`` is another run's state."""
    words: dict[str, Any] = source.cite("model") if source else {"model": "fresh weights"}
    words |= resumed.cite("resume") if resumed else {}
    words |= _cite_data("data", task.data)
    if task.valid is not None:
        words |= _cite_data("valid", task.valid)
    elif not (isinstance(task.data, HasDatabase) and task.valid_fraction):  # A Retro folder has its own split.
        words["valid_fraction"] = task.valid_fraction
    words |= {"tokenizer": str(objective.tokenizer)} if objective.tokenizer else {}
    # An objective keeps its own settings among its inputs, whose strings are fingerprints.
    return words | {name: value for name, value in objective.inputs.items() if isinstance(value, int | float)}


@dataclass(frozen=True)
class Lineage:
    """The checkpoints that a run descends from."""

    source: Source | None  # The weights that the run began with.
    latest: Source | None  # The checkpoint that it resumes from.

    @property
    def inherited(self) -> History:
        start = self.latest or self.source
        return start.history if start else History()

    def _is_continued_by(self, objective: Objective) -> bool:
        """Whether ``latest`` was trained on this objective's data, whose order must then not change."""
        state = (self.latest.info.state if self.latest else None) or {}
        return bool(state.get("inputs") == json.loads(to_json(objective.inputs)))

    def left_out(self, objective: Objective, drop_leaks: bool) -> LeftOut:
        """The documents to drop. A resumed run reuses the list in its checkpoint, so the search runs only once."""
        if self.latest and self._is_continued_by(objective):
            return dict((self.latest.info.state or {}).get("left_out", {}))
        left_out = objective.find_leaks(self.inherited) if drop_leaks else {}
        for side, what in _LEAKS.items():
            if side in left_out:
                warnings.warn(f"Left out {sum(map(len, left_out[side])):,} {what}.", stacklevel=3)
        return left_out

    def history(self, objective: Objective) -> History:
        """The history to save with the run's checkpoints. Each save fills in its step."""
        before = self.inherited
        if self._is_continued_by(objective):
            if before.trainings[-1].hashed:
                return before
            # An older release saved this checkpoint without document hashes, so make the run's record again.
            before = replace(self.source.history if self.source else History(), sees_padding=before.sees_padding)
        parts = [documents.hashes()[documents.text_spans()[1] > 0] for documents in objective.documents()]
        hashes = np.unique(np.concatenate([np.empty(0, np.uint64), *parts]))
        data = store.fingerprint(hashes if parts else objective.inputs)
        own = Training(0, objective.tokens_per_step, data, objective.split_records, hashed=True)
        return History(before.sees_padding, (*before.trainings, own), np.union1d(before.documents, hashes))
