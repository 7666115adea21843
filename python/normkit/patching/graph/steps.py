"""The nodes that stand for fused operators while the pass runs. Each has keyword arguments only.

A step keeps the traced value of the stock code's result, and with it the dtype and strides that it must give.
"""

from typing import Any

from torch.fx import Node


def norm_step(**operands: Any) -> None:
    """``(norm(x) * weight + bias) * (offset + scale) + shift``. With y, x stands for ``x + gate * y``."""


def rotary_step(**operands: Any) -> None:
    """x rotated by cos and sin, after its norm if it has one. That spans ``heads_axis`` too, if given.

    With ``rotary_dim``, only so many of the leading channels turn.
    """


def gate_step(**operands: Any) -> None:
    """``x * activation(gate)``, after x's norm if it has one. Without gate, x holds both as its halves."""


def product_step(**operands: Any) -> None:
    """The stock matrix product ``call``, of x from before its widening casts, times ``factor`` if given."""


def residual_step(**operands: Any) -> None:
    """``x + gate * y``."""


def total_step(**operands: Any) -> None:
    """The ``x + gate * y`` that the norm step ``of`` has computed."""


KIND_OF = {rotary_step: "rotary", residual_step: "residual", gate_step: "gate", product_step: "lora"}
"""The kind of site that a step is, unless it has a norm."""
STEPS = (norm_step, total_step, *KIND_OF)


def is_step(node: object, step: object) -> bool:
    return isinstance(node, Node) and node.target is step


def has_any(step: Node, *operands: str) -> bool:
    return any(step.kwargs.get(name) is not None for name in operands)


def expression(step: Node) -> str:
    """What a step computes, for the report."""
    if step.target is product_step:
        return "linear(x * factor)" if has_any(step, "factor") else "linear(x)"
    if step.target is gate_step:
        return f"{'norm(x)' if has_any(step, 'norm') else 'x'} * {step.kwargs['activation']}(gate)"
    text = "x + gate * y" if has_any(step, "gate") else "x + y" if has_any(step, "y") else "x"
    text = f"norm({text})" if has_any(step, "norm") else text
    text += " * scale" * has_any(step, "scale") + " + shift" * has_any(step, "shift")
    return f"rotary({text})" if step.target is rotary_step else text
