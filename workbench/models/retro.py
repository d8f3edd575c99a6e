"""Retro: a GPT whose chosen layers attend to the neighbors of the latest whole chunk."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.errors import InvalidValue
from workbench.models.chunks import Span, after_cached, attend_to_neighbors
from workbench.models.config import ModelConfig
from workbench.models.language import LanguageModel
from workbench.models.layers import Attention, Block, Cache, Layer, make_norm
from workbench.models.positions import Rotation, key_mask, mask_and_rotation, real_tokens, rotate, rotation
from workbench.models.shared import SharedLayer
from workbench.models.transformer import Output


def is_retrieval_tensor(name: str) -> bool:
    """Whether Retro adds this tensor to a GPT. The others are the base, which retrofitting may freeze."""
    return ".cross_" in name or ".encoder." in name


class QueryAttention(Attention):
    """Cross-attention from neighbors to the chunk that retrieved them. They share that chunk's keys and values."""

    def forward(self, x: Tensor, chunks: Tensor, real: Tensor | None, turn: Rotation | None) -> Tensor:
        """``x`` is (chunk * neighbor, token, hidden), ``chunks`` (chunk, token, hidden) and ``real`` their mask."""
        count, length, _ = chunks.shape
        query = rotate(self.heads(self.query(x)), turn).unflatten(0, (count, -1)).flatten(1, 2)
        key = rotate(self.heads(self.key(chunks)), rotation(self.config, 0, length, x.device, real))
        return self.out(self.attend(query, key, self.heads(self.value(chunks)), key_mask(real))).view_as(x)


class ConditionedLayer(Block):
    """An encoder layer that also attends to the chunk that retrieved the neighbor."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, causal=False)
        self.cross_norm = make_norm(config)
        self.cross_attention = QueryAttention(config)

    def forward(
        self, x: Tensor, mask: Tensor | None, turn: Rotation | None, chunks: Tensor, chunk_mask: Tensor | None
    ) -> Tensor:
        x = self.attend(x, mask, turn)
        x = x + self.dropout(self.cross_attention(self.cross_norm(x), chunks, chunk_mask, turn))
        return self.feed_forward(x)


class NeighborEncoder(nn.Module):
    """A bidirectional encoder that reads each neighbor separately. Its first layer also reads the query chunk."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        rest = [Layer(config, causal=False) for _ in range(config.encoder_layers - 1)]
        self.layers = nn.ModuleList([ConditionedLayer(config), *rest])
        self.norm = make_norm(config) if config.encoder_norm else None

    def forward(self, embedded: Tensor, hidden: Tensor, span: Span, cache: Cache | None) -> Tensor:
        """Encode the neighbors, (batch, chunk, neighbor, token, hidden), of the chunks that ``hidden`` completes."""
        new, size = span.new_chunks, span.chunk_length
        length = embedded.shape[1] * size
        if cache is not None:
            (hidden,) = cache.extend(self, 1, hidden)
            cache.held[self] = (hidden[:, length:],)
        if not length:
            return embedded
        chunks = hidden[:, :length].reshape(-1, size, hidden.shape[-1])
        mask = chunk_mask = None
        if span.real_tokens is not None:
            chunk_mask = span.real_tokens[:, new.start * size : new.stop * size].reshape(-1, size)
        if span.real_neighbors is not None:
            mask = key_mask(span.real_neighbors[:, new].flatten(0, 2))
        x = embedded.flatten(0, 2)
        turn = rotation(self.config, 0, x.shape[1], x.device)
        first, *rest = self.layers
        x = first(x, mask, turn, chunks, chunk_mask)
        for layer in rest:
            x = layer(x, mask, turn)
        return (x if self.norm is None else self.norm(x)).view(embedded.shape)


class ChunkedCrossAttention(Attention):
    """Chunked cross-attention (CCA) from the decoder to the encoded neighbors.

    In the "copy_ready" form, each neighbor token gets the key of the token before it. A query that matches a token then
    reads the token that follows, which is the one to copy.
    """

    def __init__(self, config: ModelConfig, number: int) -> None:
        super().__init__(config)
        self.number = number

    def _turn(self, start: int, length: int, device: torch.device) -> Rotation | None:
        return rotation(self.config, start, length, device) if self.config.cross_attention == "paper" else None

    def _keys_and_values(self, encoded: Tensor, cache: Cache | None) -> tuple[Tensor, ...]:
        if cache is not None and not encoded.shape[1]:
            return cache.held[self]
        key = self.heads(self.key(encoded))
        if self.config.cross_attention == "copy_ready":
            key = F.pad(key[:, :, :, :-1], (0, 0, 0, 0, 1, 0))
        key = rotate(key, self._turn(0, encoded.shape[3], encoded.device))
        return after_cached(self, cache, key, self.heads(self.value(encoded)))

    def forward(self, x: Tensor, encoded: Tensor, span: Span, cache: Cache | None) -> Tensor:
        turn = self._turn(span.chunk_length - 1, span.chunk_length, x.device)
        key, value = self._keys_and_values(encoded, cache)
        mixed, reads, weights = attend_to_neighbors(self, self.heads(self.query(x)), turn, key, value, span)
        if span.weights is not None and weights is not None:
            span.weights[self.number] = weights
        return self.out(mixed) * reads  # A position without neighbors adds nothing, not even the bias.


class RetroLayer(Block):
    """A decoder layer with chunked cross-attention. The first of them owns the neighbor encoder."""

    def __init__(self, config: ModelConfig, number: int) -> None:
        super().__init__(config, causal=True)
        self.cross_norm = make_norm(config)
        self.cross_attention = ChunkedCrossAttention(config, number)
        self.encoder = NeighborEncoder(config) if number == config.cross_layers[0] else None

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        turn: Rotation | None,
        cache: Cache | None = None,
        encoded: Tensor | None = None,
        span: Span | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the hidden states. If neighbors are given, return the hidden states and the encoded neighbors."""
        x = self.attend(x, mask, turn, cache)
        if encoded is None or span is None:
            return self.feed_forward(x)
        normed = self.cross_norm(x)
        if self.encoder is not None:
            encoded = self.encoder(encoded, normed, span, cache)
        if span.end >= span.chunk_length:
            x = x + self.dropout(self.cross_attention(normed, encoded, span, cache))
        return self.feed_forward(x), encoded


class Retro(LanguageModel):
    """A pipeline calls ``embed_neighbors`` on its first stage, and ``run_stage`` in place of ``run_layers``."""

    def _make_layer(self, number: int) -> nn.Module:
        if not self._takes_neighbors(number):
            return super()._make_layer(number)
        return (SharedLayer if self.config.shares_attention else RetroLayer)(self.config, number + 1)

    def _takes_neighbors(self, number: int) -> bool:
        crossing = self.config.cross_layers
        return number < crossing[-1] if self.config.shares_attention else number + 1 in crossing

    def embed_neighbors(self, neighbor_tokens: Tensor) -> Tensor:
        """Embed tokens, (batch, chunk, neighbor, token). The result is the first stage's ``encoded`` argument."""
        return self.embedding(neighbor_tokens)

    def run_stage(
        self,
        hidden: Tensor,
        encoded: Tensor,
        attention_mask: Tensor | None = None,
        neighbor_mask: Tensor | None = None,
        cache: Cache | None = None,
        weights: dict[int, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Like ``run_layers``, but also return the neighbors' states, which the next stage needs."""
        start, size = cache.length if cache else 0, encoded.shape[3] // self.config.neighbor_chunks
        real, real_neighbors = (None if mask is None else mask.bool() for mask in (attention_mask, neighbor_mask))
        span = Span(size, start, start + hidden.shape[1], real, real_neighbors, weights)
        mask, turn = mask_and_rotation(self.config, hidden, real, start)
        for number, layer in self.layers.items():
            if self._takes_neighbors(int(number)):
                hidden, encoded = layer(hidden, mask, turn, cache, encoded, span)
            else:
                hidden = layer(hidden, mask, turn, cache)
        return self._finish(hidden, cache), encoded

    def _chunk_length(self, neighbor_tokens: Tensor, batch: int, length: int) -> int:
        rows, chunks, _, tokens = shape = tuple(neighbor_tokens.shape)
        known, parts = self.config.chunk_length, self.config.neighbor_chunks
        size = known or max(tokens // parts, 1)
        if tokens != size * parts:
            raise InvalidValue(
                f"Neighbors of {tokens} tokens do not suit this model, whose neighbors are {parts} chunks"
                + (f" of {known} tokens" if known else "")
                + "; use a database with the model's chunk length."
            )
        if rows != batch or chunks < length // size or (not known and chunks > -(-length // size)):
            raise InvalidValue(
                f"neighbor_tokens has shape {shape}, but {batch} rows of {length} tokens in chunks of {size} need "
                f"({batch}, {length // size}, neighbors, {tokens}); give the neighbors of every whole chunk."
            )
        return size

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        neighbor_tokens: Tensor | None = None,
        neighbor_mask: Tensor | None = None,
        select: Tensor | None = None,
        cache: Cache | None = None,
        return_attention: bool = False,
    ) -> Output:
        """Compute the logits, with cross-attention to the neighbors.

        Args:
            input_ids: Token ids, (batch, position). With a cache, only the new tokens.
            attention_mask: 1 for real tokens and 0 for padding.
            token_type_ids: Token types, (batch, position), if the model has any.
            neighbor_tokens: Token ids, (batch, chunk, neighbor, token). None turns retrieval off.
            neighbor_mask: Booleans of the same shape that are true for real tokens.
            select: Booleans, (batch, position), that are true where logits are wanted. By default, everywhere.
            cache: A ``Cache`` of the earlier calls. The neighbors and both masks still cover the whole sequence.
            return_attention: Whether to return each position's attention weights over the neighbors that it reads.
        """
        seen = cache.length if cache else 0
        if neighbor_tokens is not None:
            self._check_tokens("neighbor_tokens", neighbor_tokens, neighbor_mask, axes=4)
        retrieving = neighbor_tokens is not None and neighbor_tokens.shape[2] > 0
        if cache and seen and retrieving != (self in cache.held):
            raise InvalidValue(
                "Retrieval cannot be switched on or off within one cache; pass neighbor_tokens in every call (with "
                "0 chunks before the first boundary) or in none."
            )
        if neighbor_tokens is None or not retrieving:
            return super().forward(input_ids, attention_mask, token_type_ids, select=select, cache=cache)
        self._check_input(input_ids, attention_mask, token_type_ids, seen)
        end = seen + input_ids.shape[1]
        size = self._chunk_length(neighbor_tokens, len(input_ids), end)
        if cache is not None:
            cache.held[self] = ()  # This marks a cache with retrieval on.
        encoded = self.embed_neighbors(neighbor_tokens[:, seen // size : end // size])
        weights: dict[int, Tensor] | None = None
        if return_attention:  # Positions before the first boundary attend to nothing.
            shape = (len(input_ids), self.config.heads, end - seen, *neighbor_tokens.shape[2:])
            weights = dict.fromkeys(self.config.cross_layers, torch.zeros(shape, device=input_ids.device))
        hidden = self.embedding(input_ids, token_type_ids, seen, attention_mask)
        hidden, _ = self.run_stage(hidden, encoded, real_tokens(attention_mask), neighbor_mask, cache, weights)
        return Output(self.head(hidden if select is None else hidden[select]), cross_attention=weights)
