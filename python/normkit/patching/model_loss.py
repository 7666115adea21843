"""Traces the loss of a transformers language model, which the model calls as ``self.loss_function``."""

from typing import Any

import torch
from torch import nn

from normkit.patching.forward import PatchedForward, patched_forward
from normkit.patching.scope import Scope

LOSS_SETTING = "_loss_function"


class Loss(nn.Module):
    """No part of the model: as a child, or if it were called, it would show in state dicts and to hooks."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.function, self.was_set = model.loss_function, LOSS_SETTING in vars(model)
        self.loss_type = getattr(model, "loss_type", None)
        vars(self)["model"] = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model
        # The model picks its function by that type in each call, unless one has been set, as ours has.
        if getattr(model, "loss_type", None) != self.loss_type:
            # Dynamo 2.9 would trace the change to the model's attributes, and lose it.
            torch.compiler.disable(self._hand_back)()  # type: ignore[no-untyped-call]
            return model.loss_function(*args, **kwargs)
        return self.function(*args, **kwargs)

    def _hand_back(self) -> None:
        hand_back_loss(vars(self)["model"])
        patched: Any = patched_forward(self)
        patched.scope.report.note(patched.name, None, "the model's loss_type has changed", "patch it again")


def take_over_loss(model: Any, name: str, scope: Scope) -> None:
    has_loss = isinstance(getattr(type(model), "loss_function", None), property)
    if (
        has_loss
        and model.get_output_embeddings() is not None
        and not isinstance(model.loss_function, nn.Module)
    ):
        loss = Loss(model)
        PatchedForward(loss).install(name, scope, False)
        vars(model)[LOSS_SETTING] = loss.forward


def traced_loss(model: nn.Module) -> Loss | None:
    loss = getattr(vars(model).get(LOSS_SETTING), "__self__", None)
    return loss if isinstance(loss, Loss) else None


def hand_back_loss(model: nn.Module) -> None:
    if (loss := traced_loss(model)) is not None:
        del vars(model)[LOSS_SETTING]
        if loss.was_set:
            vars(model)[LOSS_SETTING] = loss.function
