"""Modules over normkit's functions."""

from normkit.nn.ada_layer_norm import AdaLayerNorm
from normkit.nn.layer_norm import LayerNorm
from normkit.nn.rms_norm import RMSNorm
from normkit.nn.sync_batch_norm import SyncBatchNorm

__all__ = [
    "AdaLayerNorm",
    "LayerNorm",
    "RMSNorm",
    "SyncBatchNorm",
]
