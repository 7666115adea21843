"""Traces the loss of a transformers language model, which the model calls as ``self.loss_function``."""

from typing import Any

from torch import nn

from normkit.patching.forward import PatchedForward
from normkit.patching.scope import Scope

_SETTING = "_loss_function"


class Loss(nn.Module):
    """No part of the model: as a child, or if it were called, it would show in state dicts and to hooks."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.function, self.was_set = model.loss_function, _SETTING in vars(model)
        self.loss_type = getattr(model, "loss_type", None)
        vars(self)["model"] = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model
        # The model picks its function by that type in each call, unless one has been set, as ours has.
        if getattr(model, "loss_type", None) != self.loss_type:
            hand_back_loss(model)
            return model.loss_function(*args, **kwargs)
        return self.function(*args, **kwargs)


def take_over_loss(model: Any, name: str, scope: Scope) -> None:
    has_loss = isinstance(getattr(type(model), "loss_function", None), property)
    if (
        has_loss
        and model.get_output_embeddings() is not None
        and not isinstance(model.loss_function, nn.Module)
    ):
        loss = Loss(model)
        PatchedForward(loss).install(name, scope, False)
        vars(model)[_SETTING] = loss.forward


def hand_back_loss(model: nn.Module) -> None:
    if isinstance(loss := getattr(vars(model).get(_SETTING), "__self__", None), Loss):
        del vars(model)[_SETTING]
        if loss.was_set:
            vars(model)[_SETTING] = loss.function
