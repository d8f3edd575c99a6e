"""An adapter for a masked LM that only transformers can run, such as Longformer."""

import inspect
import json
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor

from workbench.errors import InvalidValue
from workbench.models.config import ModelConfig
from workbench.models.transformer import Model, Output


class WrappedMaskedLM(Model):
    """It is called like our own BERT, but only as a whole: it has no pipeline stages and splits no tensor."""

    def __init__(self, config: ModelConfig, model: Any = None) -> None:
        from transformers import AutoConfig, AutoModelForMaskedLM

        super().__init__(config)
        if model is None:
            try:
                settings = AutoConfig.for_model(**json.loads(config.huggingface or ""))
                model = AutoModelForMaskedLM.from_config(settings, dtype=torch.float32, trust_remote_code=False)
            except Exception as error:  # Each architecture validates in its own way.
                raise InvalidValue(
                    f"transformers cannot build this masked LM ({str(error)[:200]}); check its config.json."
                ) from error
        self.model = model
        self._takes_token_types = "token_type_ids" in inspect.signature(model.forward).parameters
        first: dict[int, str] = {}  # A tied weight has several names, and is stored under the first.
        self._stored_as = {name: first.setdefault(id(tensor), name) for name, tensor in super().weights().items()}

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in super().weights().items() if self._stored_as[name] == name}

    def tie(self) -> None:
        for name, stored in self._stored_as.items():
            if name != stored:
                owner, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(owner), attribute, self.get_parameter(stored))

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Move the model and keep its values. It has buffers, such as position ids, that no checkpoint fills."""
        return self.to(device)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        select: Tensor | None = None,
    ) -> Output:
        self._check_tokens("input_ids", input_ids, attention_mask)
        if self.config.max_positions and input_ids.shape[1] > self.config.max_positions:
            raise InvalidValue(
                f"An input of {input_ids.shape[1]} tokens outruns the model's {self.config.max_positions} positions; "
                "shorten it."
            )
        extra = {"token_type_ids": token_type_ids} if self._takes_token_types else {}

        def selected(states: Tensor) -> Tensor:
            """``select`` is a mask, or the numbers of positions over all rows, which need no waiting for the device."""
            assert select is not None
            return states[select] if select.dtype == torch.bool else states.flatten(0, 1).index_select(0, select)

        def narrow(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
            """Give the output layer only the selected positions, which saves most of its work."""
            return (selected(inputs[0]),) if inputs[0].shape[:-1] == input_ids.shape else None

        with ExitStack() as hooks:
            if select is not None and (projection := self.model.get_output_embeddings()) is not None:
                hooks.enter_context(projection.register_forward_pre_hook(narrow))
            logits = self.model(input_ids=input_ids, attention_mask=attention_mask, **extra).logits
        return Output(selected(logits) if select is not None and logits.dim() == 3 else logits)
