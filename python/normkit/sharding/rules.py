"""The rules by name, for planners that work without DTensor. Each follows from its operator's declaration."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch

from normkit.declarations.ada_layer_norm import ADA_LAYER_NORM, ADA_LAYER_NORM_GRAD
from normkit.declarations.form import Declaration, gradient_of
from normkit.declarations.gated_norm import GATED_NORM, GATED_NORM_GRAD
from normkit.declarations.layer_norm import LAYER_NORM, LAYER_NORM_GRAD
from normkit.declarations.norm_rope import NORM_ROPE, NORM_ROPE_GRAD
from normkit.declarations.row_norm import ROW_NORM, ROW_NORM_GRAD
from normkit.declarations.softmax import CONFUSION_SOFTMAX_GRAD, SOFTMAX_V2
from normkit.sharding.propagation import Sharding, TensorSpec, shard


def _rule(declaration: Declaration, doc: str, options: Any = (), **fixed: Any) -> Callable[..., Sharding]:
    """A function of the operator's inputs, and then of the attributes whose defaults ``options`` gives."""
    names = [each.name for each in declaration.inputs]
    defaults = dict.fromkeys(names[declaration.required_count :]) | dict(options)
    signature = Signature(
        [
            Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=defaults.get(name, Parameter.empty))
            for name in (*names, *options)
        ]
    )

    def rule(*args: Any, **kwargs: Any) -> Sharding:
        return shard(declaration, defaults | signature.bind(*args, **kwargs).arguments | fixed)

    rule.__name__ = rule.__qualname__ = declaration.name
    rule.__doc__, rule.__signature__ = doc, signature  # type: ignore[attr-defined]
    return rule


layer_norm = _rule(LAYER_NORM, "The outputs are y, mean, and the variance or rstd.", {"begin_norm_axis": -1})
layer_norm_grad = _rule(
    # Paddle's gradient takes beta too.
    LAYER_NORM_GRAD._replace(
        inputs=(*LAYER_NORM_GRAD.inputs, LAYER_NORM.inputs[2]),
        outputs=(*LAYER_NORM_GRAD.outputs[:2], gradient_of("beta", optional=True)),
    ),
    "The outputs are pd_x, pd_gamma and pd_beta. rstd may stand for the variance.",
    {"begin_norm_axis": -1},
)
ada_layer_norm = _rule(
    ADA_LAYER_NORM,
    "The outputs are out, mean and rstd. scale and shift are ``[B..., H]``, ``[B..., 1, H]`` or like x.",
)
ada_layer_norm_grad = _rule(
    ADA_LAYER_NORM_GRAD, "The outputs are pd_x, pd_scale, pd_shift, pd_gamma and pd_beta."
)
row_norm = _rule(
    ROW_NORM,
    "The outputs are out, total, mean and rstd. Without a norm, the last axis may stay split too.",
    {"norm": "layer"},
)
row_norm_grad = _rule(
    ROW_NORM_GRAD,
    "The outputs are pd_x, pd_y, pd_gate, pd_scale, pd_shift, pd_weight and pd_bias.",
    {"shift_shared_axes": ()},
    y_dtype=torch.float32,
    shift_dtype=torch.float32,
)
norm_rope = _rule(
    NORM_ROPE,
    "The outputs are out, mean and rstd. Tables are split with their tokens. Heads stay split too, unless\n"
    "the norm runs across them.",
    {"across_heads": False},
    norm="layer",
)
norm_rope_grad = _rule(
    NORM_ROPE_GRAD,
    "The outputs are pd_x, pd_weight and pd_bias.",
    {"across_heads": False},
    bias_dtype=torch.float32,
)
gated_norm = _rule(
    GATED_NORM,
    "The outputs are out and rstd. With a gate of its own and no norm, x's last axis may stay split too.",
    {"norm": "rms"},
)
gated_norm_grad = _rule(GATED_NORM_GRAD, "The outputs are pd_x, pd_gate and pd_weight.")


def layer_norm_reverse(
    inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec | None], begin_norm_axis: int = -1
) -> Sharding:
    """From wanted outputs (y, mean, variance) to the inputs (x, gamma, beta), whose shapes alone count."""
    given = dict(zip(("x", "gamma", "beta"), inputs, strict=True))
    return shard(LAYER_NORM, {**given, "begin_norm_axis": begin_norm_axis}, outputs)


def ada_layer_norm_reverse(
    inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec | None]
) -> Sharding:
    """From wanted outputs (out, mean, rstd) to the five inputs, whose shapes alone count."""
    names = (each.name for each in ADA_LAYER_NORM.inputs)
    return shard(ADA_LAYER_NORM, dict(zip(names, inputs, strict=True)), outputs)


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
