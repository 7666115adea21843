"""Modules over normkit's functions."""

from normkit.nn.ada_layer_norm import AdaLayerNorm
from normkit.nn.layer_norm import LayerNorm

__all__ = [
    "AdaLayerNorm",
    "LayerNorm",
]
