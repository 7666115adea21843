"""The nodes that stand for fused operators while the pass runs. Each has keyword arguments only.

A step keeps the traced value of the stock code's result, and with it the dtype and strides that it must give.
"""

from typing import Any

from torch.fx import Node


def norm_step(**operands: Any) -> None:
    """``(norm(x) * weight + bias) * (offset + scale) + shift``. With y, x stands for ``x + gate * y``."""


def rotary_step(**operands: Any) -> None:
    """x rotated by cos and sin, after its norm if it has one. That spans ``heads_axis`` too, if given."""


def residual_step(**operands: Any) -> None:
    """``x + gate * y``."""


def total_step(**operands: Any) -> None:
    """The ``x + gate * y`` that the norm step ``of`` has computed."""


STEPS = (norm_step, rotary_step, residual_step, total_step)


def is_step(node: object, step: object) -> bool:
    return isinstance(node, Node) and node.target is step


def has_any(step: Node, *operands: str) -> bool:
    return any(step.kwargs.get(name) is not None for name in operands)


def expression(step: Node) -> str:
    """What a step computes, for the report."""
    text = "x + gate * y" if has_any(step, "gate") else "x + y" if has_any(step, "y") else "x"
    text = f"norm({text})" if has_any(step, "norm") else text
    text += " * scale" * has_any(step, "scale") + " + shift" * has_any(step, "shift")
    return f"rotary({text})" if step.target is rotary_step else text
