"""Sharding rules: pure functions from how tensors are split over a device mesh to how they must be.

DTensor uses these rules with no call from the user.
"""

from normkit.sharding import autoload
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

autoload.register_with_dtensor()
