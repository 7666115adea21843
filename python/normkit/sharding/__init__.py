"""Sharding rules: pure functions from how tensors are split over a device mesh to how they must be.

DTensor uses these rules with no call from the user.
"""

import warnings

from normkit._after_import import after_import
from normkit.sharding.propagation import REPLICATED, Sharding, TensorSpec
from normkit.sharding.rules import (
    ada_layer_norm,
    ada_layer_norm_grad,
    ada_layer_norm_reverse,
    gated_norm,
    gated_norm_grad,
    layer_norm,
    layer_norm_grad,
    layer_norm_reverse,
    norm_rope,
    norm_rope_grad,
    row_norm,
    row_norm_grad,
    softmax,
    softmax_grad,
    softmax_reverse,
)

__all__ = [
    "REPLICATED",
    "Sharding",
    "TensorSpec",
    "ada_layer_norm",
    "ada_layer_norm_grad",
    "ada_layer_norm_reverse",
    "gated_norm",
    "gated_norm_grad",
    "layer_norm",
    "layer_norm_grad",
    "layer_norm_reverse",
    "norm_rope",
    "norm_rope_grad",
    "row_norm",
    "row_norm_grad",
    "softmax",
    "softmax_grad",
    "softmax_reverse",
]


def _register_with_dtensor(_: object) -> None:
    try:
        from normkit.sharding.dtensor import register_strategies

        register_strategies()
    except (ImportError, AttributeError, KeyError) as error:
        # DTensor's internals may change, and that must not break the user's import of it.
        warnings.warn(f"normkit's operators will not take DTensors: {error!r}", RuntimeWarning, stacklevel=2)


# Importing DTensor ourselves would add 0.7 s to every start. Registering on first use would miss calls that
# torch.compile traces, and an op that is called under inference mode, which DTensor sees before we do.
after_import("torch.distributed.tensor", _register_with_dtensor)
