"""The "shared" form of Retro, which adds nothing to a GPT but one gate for each attention head.

A trained GPT already has heads that copy from earlier text. Here the GPT's own layers read each neighbor as an ordinary
text, and each head also attends to those keys and values, with its own queries, in a softmax of their own. The gate
scales what the head finds there. It starts at zero, so the model starts equal to its base.
"""

import torch
from torch import Tensor

from workbench.models.chunks import Span, after_cached, attend_to_neighbors
from workbench.models.config import ModelConfig
from workbench.models.layers import Cache, Layer, Linear
from workbench.models.positions import Rotation, mask_and_rotation, rotation

_CPU_TOKENS = 512  # A CPU scores neighbors in blocks whose activations stay in its cache.


class SharedLayer(Layer):
    """A layer through which the neighbors pass beside the text. Those in ``retro_layers`` also have gates."""

    def __init__(self, config: ModelConfig, number: int) -> None:
        super().__init__(config, causal=True)
        self.config, self.number = config, number
        self.cross_gate = Linear(1, config.heads, split=0, bias=False) if number in config.cross_layers else None

    def _pass_neighbors(self, encoded: Tensor, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        """Return the neighbors' states after this layer, and their keys and values in it."""
        x = encoded.flatten(0, 2)
        real = None if span.real_neighbors is None else span.real_neighbors[:, span.new_chunks].flatten(0, 2)
        rows = max(1, _CPU_TOKENS // x.shape[1]) if x.is_cpu and not self.training else len(x)
        blocks = [
            self._pass_rows(x[at : at + rows], None if real is None else real[at : at + rows])
            for at in range(0, len(x), rows)
        ]
        x, key, value = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*blocks, strict=True))
        return x.view_as(encoded), key.unflatten(0, encoded.shape[:3]), value.unflatten(0, encoded.shape[:3])

    def _pass_rows(self, x: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        attention = self.attention
        normed, turn = self.attention_norm(x), rotation(self.config, 0, x.shape[1], x.device)
        (query, key), value = attention.queries_and_keys(normed, turn), attention.heads(attention.value(normed))
        if self.number < self.config.cross_layers[-1]:  # Nothing reads the states after the last gate.
            mask, _ = mask_and_rotation(self.config, x, real, 0)
            x = self.feed_forward(x + self.dropout(attention.out(attention.attend(query, key, value, mask, True))))
        return x, key, value

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        mask: Tensor | None,
        turn: Rotation | None,
        cache: Cache | None = None,
        encoded: Tensor | None = None,
        span: Span | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the hidden states. If neighbors are given, return the hidden states of the text and the neighbors."""
        if encoded is None or span is None:
            return super().forward(x, mask, turn, cache)
        held = None if cache is None else cache.held.get(self)
        if encoded.shape[1]:
            encoded, key, value = self._pass_neighbors(encoded, span)
            held = after_cached(self, cache, key, value)
        if self.cross_gate is None or held is None:
            return super().forward(x, mask, turn, cache), encoded
        attention, normed = self.attention, self.attention_norm(x)
        query, key = attention.queries_and_keys(normed, None)
        mixed = attention.mix(query, key, attention.heads(attention.value(normed)), mask, turn, cache)
        # With rotary positions, a window stands directly after each of its neighbors.
        after = rotation(self.config, encoded.shape[3], span.chunk_length, x.device)
        found, reads, weights = attend_to_neighbors(attention, query, after, held[0], held[1], span)
        gates = self.cross_gate(x.new_ones(1, 1)).T
        if span.weights is not None and weights is not None:
            weights[..., 0] = 0  # Heads rest on a text's first token when they find nothing, so it says nothing.
            span.weights[self.number] = weights * gates.abs().clamp(max=1)[..., None, None]
        mixed = torch.addcmul(mixed, (attention.heads(found) * gates).flatten(2), reads)
        return self.feed_forward(x + self.dropout(attention.out(mixed))), encoded
