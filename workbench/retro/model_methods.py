"""The inspector's methods that run a language model. They load torch when they are called."""

from __future__ import annotations

from workbench.retro.megatron_methods import MegatronMethods


class ModelMethods(MegatronMethods):
    pass
