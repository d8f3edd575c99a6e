"""GPT and BERT: the transformer with a language-model head."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.errors import InvalidValue
from workbench.models.config import ModelConfig
from workbench.models.layers import ACTIVATIONS, Cache, Linear, make_norm
from workbench.models.positions import real_tokens
from workbench.models.transformer import Output, Transformer


class VocabularyProjection(Linear):
    """The output layer. It gives a logit for every row of the word embeddings, and -inf for the padding rows."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.hidden, config.vocab_rows, split=0, bias=config.kind == "bert")
        self.tokens = config.vocab_size or config.vocab_rows

    def forward(self, input: Tensor) -> Tensor:
        if self.tokens == self.out_features:
            return F.linear(input, self.weight, self.bias)
        # The padding is made from the weight, so that it is a DTensor whenever the weight is one.
        new = self.weight.detach().new_full
        padding = torch.cat([new((self.tokens,), 0.0), new((self.out_features - self.tokens,), -torch.inf)])
        return F.linear(input, self.weight, padding if self.bias is None else self.bias + padding)


class Head(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dense = None
        if config.kind == "bert":
            self.dense = Linear(config.hidden, config.hidden)
            self.activation = ACTIVATIONS[config.head_activation or config.activation]()
            self.norm = make_norm(config)
        self.output = VocabularyProjection(config)

    def transform(self, hidden: Tensor) -> Tensor:
        """Apply BERT's dense layer, activation and norm, which come before the output layer. A GPT has none."""
        return hidden if self.dense is None else self.norm(self.activation(self.dense(hidden)))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.output(self.transform(hidden))


class LanguageModel(Transformer):
    """A GPT or a BERT. A pipeline calls its parts one by one: ``embedding``, ``run_layers`` and ``head``."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.head: Any = Head(config)
        self.pooler = Linear(config.hidden, config.hidden) if config.binary_head else None
        self.binary_head = Linear(config.hidden, 2) if config.binary_head else None
        self.tie()

    def tie(self) -> None:
        if self.config.tie_embeddings and self.embedding is not None and self.head is not None:
            self.head.output.weight = self.embedding.words.weight

    def weights(self) -> dict[str, Tensor]:
        """On a last pipeline stage, a tied output layer appears under the name of the word embeddings."""
        weights = super().weights()
        if self.config.tie_embeddings and self.head is not None:
            weights.setdefault("embedding.words.weight", weights.pop("head.output.weight"))
        return weights

    def keep_stage(self, layers: Collection[int], *, first: bool, last: bool) -> None:
        """Make this model one pipeline stage: keep ``layers``, the embedding if ``first``, the heads if ``last``."""
        for number in [number for number in self.layers if int(number) not in layers]:
            del self.layers[number]
        if not first:
            self.embedding = None
        if not last:
            self.norm = self.head = self.pooler = self.binary_head = None

    def _check_input(self, input_ids: Tensor, mask: Tensor | None, types: Tensor | None, seen: int) -> None:
        self._check_tokens("input_ids", input_ids, mask, seen=seen)
        if types is None or not (count := self.config.token_types):
            return
        if not isinstance(types, Tensor) or types.dtype not in (torch.int64, torch.int32):
            found = types.dtype if isinstance(types, Tensor) else type(types).__name__
            raise InvalidValue(f"token_type_ids is {found}; give a torch tensor of int64.")
        if types.shape != input_ids.shape or (not self.training and not 0 <= types.min() <= types.max() < count):
            raise InvalidValue(f"token_type_ids must have the shape of input_ids, and values from 0 to {count - 1}.")

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        select: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Output:
        """Compute the logits.

        Args:
            input_ids: Token ids, (batch, position). With a cache, only the new tokens.
            attention_mask: 1 for real tokens and 0 for padding. With a cache, it covers the earlier tokens too.
            token_type_ids: BERT's token types, (batch, position). By default, every token has type 0.
            select: Booleans, (batch, position), that are true where logits are wanted. By default, everywhere.
            cache: A ``Cache`` that holds the keys and values of the earlier calls. Only a causal model takes one.
        """
        if cache is not None and not self.config.causal:
            raise InvalidValue(f"A {self.config.kind!r} model looks ahead, so it cannot use a cache; leave it out.")
        seen = cache.length if cache else 0
        self._check_input(input_ids, attention_mask, token_type_ids, seen)
        real = real_tokens(attention_mask)
        hidden = self.run_layers(self.embedding(input_ids, token_type_ids, seen, real), real, cache)
        output = Output(self.head(hidden if select is None else hidden[select]))
        if self.pooler is not None and self.binary_head is not None:
            output.binary_logits = self.binary_head(self.pooler(hidden[:, 0]).tanh())
        return output
