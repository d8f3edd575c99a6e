"""The causal and the masked language-model objective."""

import math
from abc import abstractmethod

import torch.nn.functional as F
from torch import Tensor

from workbench.corpus import Blend, as_blend
from workbench.corpus.masking import MaskedSamples, Masker
from workbench.corpus.samples import IGNORE, Mixture, PackedSamples, Samples, TokenStream
from workbench.errors import InvalidValue
from workbench.train.engine import Engine
from workbench.train.objective import Batch, Outputs, Task
from workbench.train.sides import CorpusObjective


class _LanguageModeling(CorpusObjective):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        data, valid_data = self._split(task)
        train = as_blend(data)
        valid = None if valid_data is None else as_blend(valid_data)
        self.tokenizer = train.tokenizer or task.tokenizer
        self.vocab_size = max(train.vocab_size, valid.vocab_size if valid else 0)
        self.inputs = {"data": train.fingerprint, "valid": valid and valid.fingerprint}
        self.train = self._cut(train, training=True)
        self.valid = self._cut(valid, training=False) if valid else []  # type: ignore[assignment]

    def _cut(self, blend: Blend, training: bool) -> Samples:
        parts = []
        for name, (corpus, weight) in blend.parts.items():
            stream = TokenStream(corpus, self.tokenizer.eod_id if self.tokenizer else None)
            samples = self._samples(stream, partial=not training)
            if not len(samples):
                raise InvalidValue(
                    f"The {'training' if training else 'validation'} side of {name!r} has {len(stream):,} tokens, too "
                    f"few for a sample of seq_length={self.seq_length}; give more text, or a shorter length."
                )
            parts.append((samples, weight))
        return Mixture(parts)

    @abstractmethod
    def _samples(self, stream: TokenStream, partial: bool) -> Samples: ...

    def _hidden(self, engine: Engine, batch: Batch, carried: tuple[Tensor, ...]) -> Tensor:
        hidden = engine.model.embedding(batch["input_ids"]) if engine.first else carried[0]
        return engine.model.run_layers(hidden, batch.get("attention_mask"))


class CausalLM(_LanguageModeling):
    """Next-token prediction on the documents of ``task``, which are packed end to end."""

    def _samples(self, stream: TokenStream, partial: bool) -> Samples:
        return PackedSamples(stream, self.seq_length, partial=partial)

    def forward(self, engine: Engine, batch: Batch, *carried: Tensor) -> Outputs | Tensor:
        hidden = self._hidden(engine, batch, carried)
        return {"loss": engine.token_loss(hidden, batch["labels"])} if engine.last else hidden


class MaskedLM(_LanguageModeling):
    """Masked language modeling on the data of ``task``. Logits are computed only at the masked positions."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.scored_share = self.config.mlm_prob

    def _samples(self, stream: TokenStream, partial: bool) -> Samples:
        if self.tokenizer is None:
            raise InvalidValue("Masked LM needs the data's tokenizer; use Corpus.open(path, tokenizer=...).")
        self.vocab_size = max(self.vocab_size, self.tokenizer.vocab_size)
        masker = Masker(self.tokenizer, self.config.mlm_prob, self.config.whole_word_masking)
        return MaskedSamples(stream, self.seq_length, self.tokenizer, masker, partial=partial)

    def prepare(self, batch: Batch) -> Batch:
        batch = super().prepare(batch)
        scored = batch["labels"].flatten() != IGNORE
        # There are at least two positions, because DTensor and torch.compile treat sizes 0 and 1 specially.
        count = max(2, int(scored.sum()))
        if self.fixed_shapes:
            count = self._capacity(len(scored)) if count <= self._capacity(len(scored)) else len(scored)
        return batch | {"positions": scored.argsort(descending=True, stable=True)[:count]}  # Any others are ignored.

    def _capacity(self, positions: int) -> int:
        """A number of masked positions that is hardly ever exceeded, even if whole words are masked."""
        expected = self.config.mlm_prob * positions
        return min(positions, math.ceil(expected + 8 * math.sqrt(expected)))

    def forward(self, engine: Engine, batch: Batch, *carried: Tensor) -> Outputs | Tensor:
        labels = batch["labels"].flatten().index_select(0, batch["positions"])
        if self.model.huggingface is not None:
            logits = engine.model(batch["input_ids"], batch.get("attention_mask"), select=batch["positions"]).logits
            return {"loss": F.cross_entropy(logits.float(), labels, reduction="sum")}
        hidden = self._hidden(engine, batch, carried)
        if not engine.last:
            return hidden
        return {"loss": engine.token_loss(hidden.flatten(0, 1).index_select(0, batch["positions"]), labels)}
