"""Modules over normkit's functions."""

from normkit.nn.ada_layer_norm import AdaLayerNorm

__all__ = [
    "AdaLayerNorm",
]
