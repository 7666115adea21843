"""The rules by name, for planners that work without DTensor. Each follows from its operator's declaration."""

from collections.abc import Container, Sequence

import torch

from normkit.declarations.ada_layer_norm import ADA_LAYER_NORM, ADA_LAYER_NORM_GRAD
from normkit.declarations.form import gradient_of
from normkit.declarations.gated_norm import GATED_NORM, GATED_NORM_GRAD
from normkit.declarations.layer_norm import LAYER_NORM, LAYER_NORM_GRAD
from normkit.declarations.norm_rope import NORM_ROPE, NORM_ROPE_GRAD
from normkit.declarations.row_norm import ROW_NORM, ROW_NORM_GRAD
from normkit.declarations.softmax import CONFUSION_SOFTMAX_GRAD, SOFTMAX_V2
from normkit.sharding.propagation import Sharding, TensorSpec, shard

# Paddle's gradient takes beta too.
_LAYER_NORM_GRAD = LAYER_NORM_GRAD._replace(
    inputs=(*LAYER_NORM_GRAD.inputs, LAYER_NORM.inputs[2]),
    outputs=(*LAYER_NORM_GRAD.outputs[:2], gradient_of("beta", optional=True)),
)


def layer_norm(
    x: TensorSpec, gamma: TensorSpec | None = None, beta: TensorSpec | None = None, begin_norm_axis: int = -1
) -> Sharding:
    """The outputs are y, mean, and the variance or rstd."""
    return shard(LAYER_NORM, locals())


def layer_norm_reverse(
    inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec | None], begin_norm_axis: int = -1
) -> Sharding:
    """From wanted outputs (y, mean, variance) to the inputs (x, gamma, beta), whose shapes alone count."""
    given = dict(zip(("x", "gamma", "beta"), inputs, strict=True))
    return shard(LAYER_NORM, {**given, "begin_norm_axis": begin_norm_axis}, outputs)


def layer_norm_grad(
    dy: TensorSpec,
    x: TensorSpec,
    variance: TensorSpec,
    mean: TensorSpec,
    gamma: TensorSpec | None = None,
    beta: TensorSpec | None = None,
    begin_norm_axis: int = -1,
) -> Sharding:
    """The outputs are pd_x, pd_gamma and pd_beta. rstd may stand for the variance."""
    return shard(_LAYER_NORM_GRAD, locals())


def ada_layer_norm(
    x: TensorSpec,
    scale: TensorSpec,
    shift: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
) -> Sharding:
    """The outputs are out, mean and rstd. scale and shift are ``[B..., H]``, ``[B..., 1, H]`` or like x."""
    return shard(ADA_LAYER_NORM, locals())


def ada_layer_norm_reverse(
    inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec | None]
) -> Sharding:
    """From wanted outputs (out, mean, rstd) to the five inputs, whose shapes alone count."""
    names = (each.name for each in ADA_LAYER_NORM.inputs)
    return shard(ADA_LAYER_NORM, dict(zip(names, inputs, strict=True)), outputs)


def ada_layer_norm_grad(
    dy: TensorSpec,
    x: TensorSpec,
    rstd: TensorSpec,
    mean: TensorSpec | None,
    scale: TensorSpec,
    gamma: TensorSpec | None = None,
    beta: TensorSpec | None = None,
) -> Sharding:
    """The outputs are pd_x, pd_scale, pd_shift, pd_gamma and pd_beta."""
    return shard(ADA_LAYER_NORM_GRAD, locals())


def row_norm(
    x: TensorSpec,
    y: TensorSpec | None = None,
    gate: TensorSpec | None = None,
    scale: TensorSpec | None = None,
    shift: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    norm: str = "layer",
) -> Sharding:
    """The outputs are out, total, mean and rstd. Without a norm, the last axis may stay split too."""
    return shard(ROW_NORM, locals())


def row_norm_grad(
    grad: TensorSpec,
    grad_total: TensorSpec | None = None,
    x: TensorSpec | None = None,
    rstd: TensorSpec | None = None,
    mean: TensorSpec | None = None,
    y: TensorSpec | None = None,
    gate: TensorSpec | None = None,
    scale: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    shift_shared_axes: Container[int] = (),
) -> Sharding:
    """The outputs are pd_x, pd_y, pd_gate, pd_scale, pd_shift, pd_weight and pd_bias."""
    return shard(ROW_NORM_GRAD, {**locals(), "y_dtype": torch.float32, "shift_dtype": torch.float32})


def norm_rope(
    x: TensorSpec,
    cos: TensorSpec,
    sin: TensorSpec,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    across_heads: bool = False,
) -> Sharding:
    """The outputs are out, mean and rstd. Tables are split with their tokens. Heads stay split too, unless
    the norm runs across them."""
    return shard(NORM_ROPE, {**locals(), "norm": "layer"})


def norm_rope_grad(
    grad: TensorSpec,
    cos: TensorSpec,
    sin: TensorSpec,
    x: TensorSpec | None = None,
    rstd: TensorSpec | None = None,
    mean: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    across_heads: bool = False,
) -> Sharding:
    """The outputs are pd_x, pd_weight and pd_bias."""
    return shard(NORM_ROPE_GRAD, {**locals(), "bias_dtype": torch.float32})


def gated_norm(
    x: TensorSpec, gate: TensorSpec | None = None, weight: TensorSpec | None = None, norm: str = "rms"
) -> Sharding:
    """The outputs are out and rstd. With a gate of its own and no norm, x's last axis may stay split too."""
    return shard(GATED_NORM, locals())


def gated_norm_grad(
    grad: TensorSpec,
    x: TensorSpec,
    gate: TensorSpec | None = None,
    rstd: TensorSpec | None = None,
    weight: TensorSpec | None = None,
) -> Sharding:
    """The outputs are pd_x, pd_gate and pd_weight."""
    return shard(GATED_NORM_GRAD, locals())


def softmax(x: TensorSpec, axis: int = -1) -> Sharding:
    """For softmax and log-softmax. Axes after ``axis`` stay split too."""
    return shard(SOFTMAX_V2, {"x": x, "axes": [axis]})


def softmax_reverse(y: TensorSpec, axis: int = -1) -> Sharding:
    """From the wanted output to the input, which lies as it does."""
    return softmax(y, axis)


def softmax_grad(y: TensorSpec, dy: TensorSpec, axis: int = -1) -> Sharding:
    """For all three gradient operators, from the forward's output and its gradient. They may broadcast."""
    inputs, outputs = shard(
        CONFUSION_SOFTMAX_GRAD._replace(unsplit="[axis]"), {"x": y, "grad": dy, "axis": axis}
    )
    return Sharding(inputs[::-1], outputs)
