"""A model's architecture, and how it divides under tensor parallelism (tp) and pipeline parallelism (pp).

This module imports without torch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.errors import InvalidValue, check_bool, check_choice, check_float, check_int, refuse_unknown_settings

_CHOICES = {
    "kind": ("gpt", "bert", "biencoder", "retro"),
    "positions": ("learned", "rotary"),
    "norm": ("pre", "post"),
    "norm_type": ("layer", "rms"),
    "activation": ("gelu", "gelu_tanh", "relu", "swiglu"),
    "head_activation": ("gelu", "gelu_tanh", "relu"),
    "init": ("normal", "fan_in"),
    "cross_attention": ("paper", "copy_ready", "shared"),
    "tower": ("transformer", "bag"),
    "pooling": ("first", "mean", "pooler"),
}
_MAY_BE_ZERO = ("position_offset", "token_types", "projection")
# These are stored only if they differ from their defaults, because a stored run is recognized by its stored settings.
_STORED_IF_SET = (
    *("kv_heads", "rope_theta", "rope_scaling", "sliding_window", "relative_positions", "norm_type"),
    *("bias", "qkv_bias", "mlp_bias", "qk_norm", "tie_embeddings"),
)


@refuse_unknown_settings
@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's scaling of the rotary frequencies, under transformers' names. The defaults are Llama 3.1's."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checked = check_float(name, value, 1e-6) if name.endswith("factor") else check_int(name, value)
            object.__setattr__(self, name, checked)
        if self.high_freq_factor <= self.low_freq_factor:
            raise InvalidValue(f"rope_scaling={self} is not valid; raise high_freq_factor above low_freq_factor.")

    @classmethod
    def parse(cls, value: Any) -> RopeScaling:
        if isinstance(value, cls):
            return value
        settings: Any = {"rope_type": value} if isinstance(value, str) else value
        if not isinstance(settings, Mapping) or settings.get("rope_type", settings.get("type", "llama3")) != "llama3":
            raise InvalidValue(
                f"rope_scaling={value!r} is not supported; give 'llama3', or a dict of its settings, such as "
                "{'factor': 32}."
            )
        return cls(**{name: number for name, number in settings.items() if name not in ("rope_type", "type")})


@refuse_unknown_settings
@dataclass(frozen=True, repr=False)
class ModelConfig:
    """The architecture of a model. A config is frozen; ``replace`` returns a changed copy.

    >>> ModelConfig(kind="gpt", layers=2, hidden=64).replace(heads=8).head_width
    8

    Args:
        kind: "gpt", "bert", "retro" or "biencoder".
        layers: The number of transformer layers.
        hidden: The width of the hidden states.
        heads: The number of attention heads.
        dropout: The dropout rate after the embedding and on each residual branch.
        attention_dropout: The dropout rate of the attention weights. None means ``dropout``.
        kv_heads: The number of key-value heads in self-attention (grouped-query attention). None means ``heads``.
        head_size: The width of one attention head. None means ``hidden / heads``.
        ffn_hidden: The width of the feed-forward network. None means ``4 * hidden``.
        vocab_size: The number of tokens. With None, the Trainer takes it from the data.
        padded_vocab_size: The rows of the word embedding table, if it has more rows than there are tokens.
        max_positions: The longest input for learned positions. With None, the Trainer takes it from the data. For
            rotary positions it is the context that the model was made for, within which scoring and generation stay.
        positions: "learned" or "rotary" (RoPE). None means "rotary" for Retro and "learned" otherwise.
        rope_theta: The base of the rotary frequencies.
        rope_scaling: "llama3" for Llama 3.1's scaling of those frequencies, or a dict that changes its ``factor``,
            ``low_freq_factor``, ``high_freq_factor`` or ``original_max_position_embeddings``.
        sliding_window: The window of a model that was trained with sliding attention. A longer input is refused.
        relative_positions: Whether a bi-encoder adds MPNet's learned bias for each distance to its attention scores.
        position_offset: The first position id of an encoder. RoBERTa uses 2, which is its padding token's id plus 1.
            With an offset, padding tokens take no position.
        norm: "pre" puts the norm before each sublayer. "post" puts it after each residual sum, as BERT does.
        norm_type: "layer" for LayerNorm, or "rms" for RMSNorm.
        norm_eps: The epsilon of the norms.
        qk_norm: Whether self-attention normalizes each query and key head before it is rotated, as Qwen3 does.
        activation: "gelu", "gelu_tanh" (the approximation that GPT-2 uses), "relu" or "swiglu".
        bias: Whether the linear layers of attention and of the feed-forward network have biases.
        qkv_bias: Whether the query, key and value projections have biases. None means ``bias``.
        mlp_bias: Whether the feed-forward network has biases. None means ``bias``.
        tie_embeddings: Whether the output layer shares its weight with the word embeddings.
        init: "normal" is GPT-2's initialization, and "fan_in" is PyTorch's for linear layers. None means "fan_in" for
            Retro and "normal" otherwise.
        init_std: The standard deviation of ``init="normal"``.
        token_types: The number of token types (segments). BERT has 2.
        head_activation: The activation in BERT's LM head. None means ``activation``.
        binary_head: Whether BERT has its pooler and its two-way classifier, which read position 0.
        huggingface: The text of the config.json of a masked LM that transformers runs. The checkpoint reader sets it.
        chunk_length: Retro's chunk length in tokens. With None, it comes from the data.
        num_neighbors: How many neighbors Retro reads for each chunk in training. A call may pass any number.
        neighbor_chunks: The length of a neighbor in chunks. 2 is the retrieved chunk and its continuation.
        retro_layers: The layers with cross-attention, counted from 1. None means every third layer from the middle,
            and in the "shared" form every layer.
        encoder_layers: The number of layers in Retro's neighbor encoder.
        encoder_norm: Whether the neighbor encoder ends with a norm. Megatron's does not.
        cross_attention: "paper" follows the Retro paper. With "copy_ready", a small model learns to copy sooner.
            "shared" has no encoder: the model's own layers read the neighbors, and each head gets a gate.
        tower: A bi-encoder's encoder: "transformer", or "bag" for a weighted average of word vectors.
        shared_towers: Whether a bi-encoder uses one tower for both queries and contexts.
        pooling: How a tower makes one vector: "first" (position 0), "mean", or "pooler" (position 0, dense, tanh).
        projection: The size of a bi-encoder's embeddings. 0 means no projection, so the size is ``hidden``.
        normalize: Whether a bi-encoder's embeddings have unit length. None means True for the "bag" tower only.
    """

    kind: str = "gpt"
    layers: int = 4
    hidden: int = 128
    heads: int = 4
    dropout: float = 0.0
    _: dataclasses.KW_ONLY
    attention_dropout: float | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    ffn_hidden: int | None = None
    vocab_size: int | None = None
    padded_vocab_size: int | None = None
    max_positions: int | None = None
    positions: str | None = None
    rope_theta: float = 10_000.0
    rope_scaling: Any = None
    sliding_window: int | None = None
    relative_positions: bool = False
    position_offset: int = 0
    norm: str = "pre"
    norm_type: str = "layer"
    norm_eps: float = 1e-5
    qk_norm: bool = False
    activation: str = "gelu"
    bias: bool = True
    qkv_bias: bool | None = None
    mlp_bias: bool | None = None
    tie_embeddings: bool = True
    init: str | None = None
    init_std: float = 0.02
    token_types: int = 0
    head_activation: str | None = None
    binary_head: bool = False
    huggingface: str | None = None
    chunk_length: int | None = None
    num_neighbors: int = 2
    neighbor_chunks: int = 2
    retro_layers: tuple[int, ...] | None = None
    encoder_layers: int = 2
    encoder_norm: bool = True
    cross_attention: str = "paper"
    tower: str = "transformer"
    shared_towers: bool = False
    pooling: str = "first"
    projection: int = 128
    normalize: bool | None = None

    def __post_init__(self) -> None:
        retro = self.kind == "retro"
        by_kind = {
            "positions": "rotary" if retro else "learned",
            "init": "fan_in" if retro else "normal",
            "normalize": self.tower == "bag",
        }
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                value = by_kind.get(field.name)
            else:
                value = _parse(field.name, str(field.type), value)
            object.__setattr__(self, field.name, value)
        if self.huggingface is None:
            self._check_together()
        elif self.kind != "bert":
            raise InvalidValue(f"kind={self.kind!r} cannot wrap a Hugging Face masked LM; use kind='bert'.")

    def _check_together(self) -> None:
        if self.head_size is None and self.hidden % self.heads:
            raise InvalidValue(
                f"hidden={self.hidden} cannot be cut into heads={self.heads}; choose a divisor, or give head_size."
            )
        if self.positions == "rotary" and self.head_width % 2:
            raise InvalidValue(
                f"Rotary positions need an even head size, not {self.head_width}; change hidden, heads or positions."
            )
        if self.heads % self.key_value_heads:
            raise InvalidValue(f"kv_heads={self.kv_heads} does not divide heads={self.heads}; choose a divisor.")
        for name in ("rope_theta", "rope_scaling"):
            if self.positions != "rotary" and getattr(self, name) != getattr(ModelConfig, name):
                raise InvalidValue(f"{name}={getattr(self, name)!r} needs positions='rotary'; add that, or omit it.")
        if self.relative_positions and self.kind != "biencoder":
            raise InvalidValue(f"relative_positions=True needs kind='biencoder', not {self.kind!r}; leave it out.")
        if self.vocab_size and self.padded_vocab_size and self.padded_vocab_size < self.vocab_size:
            raise InvalidValue(
                f"A vocabulary of {self.vocab_size:,} does not fit a word table of {self.padded_vocab_size:,} rows; "
                "check that the tokenizer is the model's."
            )
        if self.binary_head and self.kind != "bert":
            raise InvalidValue(f"binary_head=True needs kind='bert', not {self.kind!r}; leave it out.")
        if self.position_offset and self.causal:
            raise InvalidValue(f"position_offset={self.position_offset} is for encoders; leave it out.")
        for name in ("encoder_layers", "encoder_norm"):
            if self.shares_attention and getattr(self, name) != getattr(ModelConfig, name):
                raise InvalidValue(f"{name}={getattr(self, name)} needs an encoder, which 'shared' lacks; omit it.")
        if self.kind == "retro" and self.norm != "pre":
            raise InvalidValue(f"norm={self.norm!r} is not available for Retro; use norm='pre'.")
        if self.kind == "retro" and self.cross_layers[-1] > self.layers:
            raise InvalidValue(f"retro_layers={self.retro_layers} must lie from 1 to layers={self.layers}.")

    @property
    def causal(self) -> bool:
        return self.kind in ("gpt", "retro")

    @property
    def shares_attention(self) -> bool:
        """Whether this is a Retro of the "shared" form."""
        return self.kind == "retro" and self.cross_attention == "shared"

    @property
    def head_width(self) -> int:
        """The width of one attention head."""
        return self.head_size or self.hidden // self.heads

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias if self.qkv_bias is None else self.qkv_bias

    @property
    def has_mlp_bias(self) -> bool:
        return self.bias if self.mlp_bias is None else self.mlp_bias

    @property
    def context_length(self) -> int | None:
        """The longest input that the model was made for, if that is known."""
        return min(filter(None, (self.max_positions, self.sliding_window)), default=None)

    def newer_setting(self) -> str | None:
        """Return the first setting of the layers, as ``name=value``, that neither GPT-2 nor BERT has."""
        newer = {
            "positions": self.positions != "learned",
            "kv_heads": self.key_value_heads != self.heads,
            "sliding_window": self.sliding_window,
            "relative_positions": self.relative_positions,
            "norm_type": self.norm_type != "layer",
            "qk_norm": self.qk_norm,
            "activation": self.activation == "swiglu",
            "bias": not self.bias,
            "qkv_bias": not self.has_qkv_bias,
            "mlp_bias": not self.has_mlp_bias,
        }
        return next((f"{name}={getattr(self, name)!r}" for name in newer if newer[name]), None)

    def check_window(self, length: int) -> None:
        """Refuse an input of ``length`` tokens if the sliding window would hide some of them."""
        if self.sliding_window and length > self.sliding_window:
            raise InvalidValue(
                f"A sequence of {length} tokens outruns the model's sliding_window={self.sliding_window}, and the "
                "workbench computes full attention only; shorten the sequence."
            )

    @property
    def ffn_width(self) -> int:
        return self.ffn_hidden or 4 * self.hidden

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def vocab_rows(self) -> int:
        """The number of rows in the word embedding table, padding included."""
        rows = self.padded_vocab_size or self.vocab_size
        if rows is None:
            raise InvalidValue("The model has no vocab_size yet; give one, or let the Trainer take it from the data.")
        return rows

    @property
    def cross_layers(self) -> tuple[int, ...]:
        """The layers, counted from 1, that attend to neighbors."""
        if self.kind != "retro":
            return ()
        if self.shares_attention:
            return self.retro_layers or tuple(range(1, self.layers + 1))
        return self.retro_layers or tuple(range(max(self.layers // 2, min(self.layers, 2)), self.layers + 1, 3))

    def replace(self, **settings: Any) -> ModelConfig:
        """Return a copy in which the given ``settings``, any of the constructor's arguments, are changed.

        ``positions`` and ``init`` keep their values when ``kind`` changes, so that a Retro's baseline differs in
        nothing else. ``normalize`` follows a new ``tower``, unless it was not the old tower's default.
        """
        if "tower" in settings and self.normalize == (self.tower == "bag"):
            settings = {"normalize": None} | settings
        return dataclasses.replace(self, **settings)

    def padded(self, multiple: int) -> ModelConfig:
        """Return a copy whose word embedding table is the vocabulary rounded up to a multiple of ``multiple``."""
        if self.huggingface is not None:
            return self
        rows = -(-(self.vocab_size or self.vocab_rows) // multiple) * multiple
        return self.replace(padded_vocab_size=None if rows == self.vocab_size else rows)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, which ``from_dict`` reads back."""
        settings = {**dataclasses.asdict(self), "retro_layers": self.retro_layers and list(self.retro_layers)}
        unset = [name for name in _STORED_IF_SET if getattr(self, name) == getattr(ModelConfig, name)]
        return {name: value for name, value in settings.items() if name not in unset}

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> ModelConfig:
        """Make a config from ``settings``, a dict of the constructor's arguments."""
        if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
            raise InvalidValue(f"{settings!r} is not a model's settings; give a dict of names and values.")
        return cls(**settings)

    def __repr__(self) -> str:
        plain = ModelConfig(kind=self.kind, tower=self.tower)
        shown = [
            f"{name}={'...' if name == 'huggingface' else repr(value)}"
            for name, value in dataclasses.asdict(self).items()
            if name in ("kind", "layers", "hidden", "heads") or value != getattr(plain, name) or value == "bag"
        ]
        return f"ModelConfig({', '.join(shown)})"


def stage_layers(layers: int, stages: int, stage: int) -> range:
    """Return the layers, counted from 0, that a pipeline stage holds.

    If the layers do not divide evenly, the later stages get one fewer, because the last stage also holds the head.

    >>> [list(stage_layers(6, 4, stage)) for stage in range(4)]
    [[0, 1], [2, 3], [4], [5]]
    """
    each, extra = divmod(layers, stages)
    return range(stage * each + min(stage, extra), (stage + 1) * each + min(stage + 1, extra))


def stage_of(name: str, config: ModelConfig, stages: int) -> int:
    """Return the pipeline stage that owns a weight. The first stage owns the embedding, and the last owns the heads."""
    part, _, rest = name.partition(".")
    if part != "layers":
        return 0 if part == "embedding" else stages - 1
    layer = int(rest.partition(".")[0])
    return next(stage for stage in range(stages) if layer in stage_layers(config.layers, stages, stage))


def split_problem(config: ModelConfig, tp: int, pp: int) -> str | None:
    """Return the reason why the model cannot be split into ``tp`` shards and ``pp`` stages, or None if it can."""
    if config.huggingface is not None and tp * pp > 1:
        return "only transformers runs this model, and it cannot split the layers, so it trains data-parallel only"
    if config.kind == "biencoder" and pp > 1:
        return "a bi-encoder has no pipeline stages"
    if config.heads % tp:
        return f"{config.heads} heads cannot split across tp={tp}"
    if config.key_value_heads % tp:
        return f"kv_heads={config.kv_heads} key-value heads cannot split across tp={tp}"
    if config.ffn_width % tp:
        return f"{config.ffn_width} feed-forward units cannot split across tp={tp}"
    if pp > config.layers:
        return f"{config.layers} layer(s) cannot fill pp={pp} stages"
    return None


def _parse(name: str, annotation: str, value: Any) -> Any:
    """Check one setting by its type annotation, and return it in that type."""
    if name in _CHOICES:
        return check_choice(name, value, _CHOICES[name])
    if name == "rope_scaling":
        return RopeScaling.parse(value)
    if name == "rope_theta":
        return check_float(name, value, 1.0)
    if annotation.startswith("int"):
        return check_int(name, value, 0 if name in _MAY_BE_ZERO else 1)
    if annotation.startswith("float"):
        return check_float(name, value, 0.0, 0.99 if name.endswith("dropout") else 10.0)
    if annotation.startswith("bool"):
        return check_bool(name, value)
    if name == "retro_layers":
        listed = value.strip("[]() ,").split(",") if isinstance(value, str) else value
        numbers = {check_int(name, layer) for layer in (listed if isinstance(listed, Iterable) else [listed])}
        if not numbers:
            raise InvalidValue(f"retro_layers={value!r} names no layer; give at least one, or use kind='gpt'.")
        return tuple(sorted(numbers))
    if not isinstance(value, str):
        raise InvalidValue(f"{name}={value!r} is not valid; give JSON text.")
    return value
