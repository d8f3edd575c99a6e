"""Which class a configuration describes."""

from __future__ import annotations

from workbench.models.biencoder import BiEncoder
from workbench.models.config import ModelConfig
from workbench.models.language import LanguageModel
from workbench.models.retro import Retro
from workbench.models.transformer import Model
from workbench.models.wrapped import WrappedMaskedLM


def model_class(config: ModelConfig) -> type[Model]:
    if config.huggingface is not None:
        return WrappedMaskedLM
    return {"gpt": LanguageModel, "bert": LanguageModel, "retro": Retro, "biencoder": BiEncoder}[config.kind]
