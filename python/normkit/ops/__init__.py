"""``torch.ops.normkit.*``: one op for each CANN operator. Importing this package registers them."""

from normkit.ops.ada_layer_norm import ADA_LAYER_NORM, ADA_LAYER_NORM_GRAD
from normkit.ops.layer_norm import LAYER_NORM, LAYER_NORM_GRAD, LAYER_NORM_GRAD_V3, LAYER_NORM_V3
from normkit.ops.norm_rope import NORM_ROPE, NORM_ROPE_GRAD
from normkit.ops.operator import Operator
from normkit.ops.row_norm import ROW_NORM, ROW_NORM_GRAD
from normkit.ops.softmax import (
    CONFUSION_SOFTMAX_GRAD,
    LOG_SOFTMAX_GRAD,
    LOG_SOFTMAX_V2,
    SOFTMAX_GRAD,
    SOFTMAX_V2,
)
from normkit.ops.sync_batch_norm import BACKWARD_ELEMT, BACKWARD_REDUCE, GATHER_STATS

OPERATORS: tuple[Operator, ...] = (
    ROW_NORM,
    ROW_NORM_GRAD,
    NORM_ROPE,
    NORM_ROPE_GRAD,
    ADA_LAYER_NORM,
    ADA_LAYER_NORM_GRAD,
    LAYER_NORM,
    LAYER_NORM_V3,
    LAYER_NORM_GRAD,
    LAYER_NORM_GRAD_V3,
    GATHER_STATS,
    BACKWARD_REDUCE,
    BACKWARD_ELEMT,
    SOFTMAX_V2,
    SOFTMAX_GRAD,
    LOG_SOFTMAX_V2,
    LOG_SOFTMAX_GRAD,
    CONFUSION_SOFTMAX_GRAD,
)

__all__ = ["OPERATORS", "Operator"]
