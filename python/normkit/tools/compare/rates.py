"""An operator's modelled time on an Ascend 910B. docs/compare.md gives the sources and the error."""

from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from normkit.ops.operator import BY_NAME
from normkit.tools.compare.dispatcher import by_name, name_of, tensors_in, tree_map_only
from normkit.tools.compare.without_values import Layout
from normkit.tools.simulation import DEFAULT_SOC, record

PRODUCT_FLOPS = 300e12
ATTENTION_FLOPS = 150e12
BYTES_PER_SECOND = 1.5e12
LAUNCH_SECONDS = 6e-6
# Assumed: we found no timing of a float32 product.
_FLOAT32_SLOWDOWN = 4
# Five products in the backward, for the forward's two.
_BACKWARD_OVER_FORWARD = 2.5

Call = tuple[Any, tuple[Any, ...]]
"""One of normkit's operators, and its arguments with a layout for each tensor."""


def seconds(bytes_moved: int, arithmetic_seconds: float = 0.0) -> float:
    return LAUNCH_SECONDS + max(bytes_moved / BYTES_PER_SECOND, arithmetic_seconds)


def arithmetic(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any
) -> tuple[str, float]:
    """The kind of launch, and the seconds that its arithmetic takes."""
    name = name_of(operator)
    if "attention" in name and "query" in (named := by_name(operator, args, kwargs)):
        is_causal = named.get("is_causal") or named.get("sparse_mode")
        flops = 4 * named["query"].numel() * _count_of_keys(named) / (2 if is_causal else 1)
        is_backward = name.endswith(("backward", "grad"))
        kind, rate = "attention", ATTENTION_FLOPS / (_BACKWARD_OVER_FORWARD if is_backward else 1)
    elif name == "_grouped_mm":
        kind, rate, flops = "products", PRODUCT_FLOPS, 2 * args[0].numel() * args[1].shape[-1]
    elif formula := flop_registry.get(operator.overloadpacket):
        kind, rate, flops = "products", PRODUCT_FLOPS, formula(*args, **kwargs, out_val=results)
    else:
        return "other", 0.0
    return kind, flops / rate * (_FLOAT32_SLOWDOWN if tensors_in(args)[0].itemsize > 2 else 1)


def _count_of_keys(named: dict[str, Any]) -> float:
    """For each query. torch_npu names the order of the axes, and in "TND" the sequences lie end to end."""
    layout = named.get("input_layout", "BNSD")
    if "S" in layout:
        return float(named["key"].shape[layout.index("S")])
    return float(named["key"].shape[0] / len(named.get("actual_seq_kvlen") or [0]))


def call_of_ours(operator: Any, args: tuple[Any, ...]) -> Call | None:
    if operator.namespace != "normkit" or name_of(operator) not in BY_NAME:
        return None
    described = tree_map_only(torch.Tensor, Layout.of, args)
    return operator, tuple(tuple(given) if isinstance(given, list) else given for given in described)


@cache
def on_the_simulator(call: Call) -> list[tuple[int, float]]:
    """The bytes and seconds of each launch that the call causes, with the copies that CANN makes."""
    operator, args = call
    with record(DEFAULT_SOC, {"timing_only": 1}) as run:
        operator(*tree_map_only(Layout, Layout.on_cpu, args))
    return [(launch.gm_bytes, launch.micros * 1e-6) for launch in run.launches]
