"""Recognises a norm module by what its forward computes, with the graph pass's patterns.

A forward may branch on dtypes, the device, autocast or its module's attributes. So it is recorded once for
each combination of them that occurs.
"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from normkit._torch_internals import has_children, tensor_names, traced_value
from normkit.patching.graph import fusion
from normkit.patching.graph.nodes import cast_source, is_reshape, operation, unwidened
from normkit.patching.graph.steps import is_step, norm_step
from normkit.patching.operands import is_ordinary
from normkit.patching.recording import Recording
from normkit.patching.shortcuts import take_shortcuts

_SETTINGS = (bool, int, float, str, tuple, torch.Size, torch.dtype, type(None))
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_OF_WRAPPERS = ("forward", "normkit_", "_replicate")
_MOST_PLANS = 4096
_DEPENDS_ON_SIZES: Any = object()
_shared_plans: dict[Any, "Plan | None"] = {}


@dataclass(frozen=True)
class PlainNorm:
    """``norm(x) * weight + bias`` with a contiguous result. A modulation can be added to that."""

    norm: str
    eps: float
    affine: dict[str, str]
    """The module's names for those of "weight" and "bias" that it has."""
    dtype: torch.dtype


@dataclass(frozen=True)
class Plan:
    fused: Callable[..., Tensor] | None
    """Takes x and the module's tensors. None if the stock code already runs one kernel."""
    plain: PlainNorm | None


class Recogniser:
    """Makes and keeps the plans of one module."""

    def __init__(self) -> None:
        self._attribute_count = -1

    def plan(self, module: nn.Module, x: Tensor) -> tuple[Plan | None, dict[str, Tensor]]:
        """The plan for this call, or None if it must run the stock code; and the module's tensors."""
        if len(vars(module)) != self._attribute_count:
            self._read_attributes(module)
        if has_children(module):
            return None, {}
        # This runs on every call, and a device's type is slow to read.
        cls, device, shape, kind = type(module), x.device, x.shape, "cpu" if x.is_cpu else x.device.type
        autocast = (
            kind in ("cpu", "npu") and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        )
        key: list[Any] = [
            self._names,
            cls,
            cls.forward,
            x.dtype,
            device,
            len(shape),
            shape and shape[-1],
            autocast,
        ]
        if not x.is_contiguous():
            strides = x.stride()
            key += [
                (size == 1, sorted(strides).index(stride))
                for size, stride in zip(x.shape, strides, strict=True)
            ]
        tensors = {}
        for name in self._names:
            value = getattr(module, name, None)
            if isinstance(value, Tensor):
                if not is_ordinary(value) or value.device != device:
                    return None, {}
                tensors[name], value = value, (value.dtype, value.shape)
            key.append(value if type(value) in _SETTINGS else id(value))
        return self._remembered(module, tuple(key), x, tensors), tensors

    def typical_plan(self, module: nn.Module) -> Plan | None:
        """For bfloat16, before any input is seen. The parameters may be sharded, offloaded or unmade."""
        self._read_attributes(module)
        values = {name: getattr(module, name, None) for name in self._names}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        if any(
            isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer)
            for tensor in tensors.values()
        ):
            return None
        if not isinstance(module, nn.RMSNorm) and any(tensor.dim() > 1 for tensor in tensors.values()):
            return None
        shapes = [getattr(module, "normalized_shape", None), *(tensor.shape for tensor in tensors.values())]
        row = next((shape for shape in shapes if isinstance(shape, tuple) and shape and all(shape)), (8,))
        device = next((t.device for t in tensors.values() if t.device.type == "npu"), torch.device("cpu"))
        one = torch.empty((), dtype=torch.bfloat16, device="meta")
        tensors = {
            name: one.new_empty(tensor.shape if tensor.numel() else row) for name, tensor in tensors.items()
        }
        settings = [tensors[name].shape if name in tensors else value for name, value in values.items()]
        key = (
            type(module),
            type(module).forward,
            device,
            self._names,
            *(s if type(s) in _SETTINGS else id(s) for s in settings),
        )
        return self._remembered(module, key, one.new_empty(2, 3, *row), tensors, device)

    def _read_attributes(self, module: nn.Module) -> None:
        names = {name for name in vars(module) if not name.startswith(_OF_WRAPPERS)} - _OF_EVERY_MODULE
        names.update(tensor_names(module))
        self._names, self._attribute_count = tuple(sorted(names)), len(vars(module))
        # Modules share plans only if their keys hold all that the forward can read.
        values = [getattr(module, name, None) for name in names]
        alike = all(isinstance(value, Tensor) or type(value) in _SETTINGS for value in values)
        self._plans = _shared_plans if alike else {}

    def _remembered(
        self, module: nn.Module, key: Any, x: Tensor, tensors: dict[str, Tensor], device: Any = None
    ) -> Plan | None:
        try:
            plan = self._plans.get(key, _DEPENDS_ON_SIZES)
        except TypeError:  # A tuple among the attributes holds a list.
            return None
        if plan is not _DEPENDS_ON_SIZES:
            return plan
        sized = key, x.shape, x.stride()
        if (plan := self._plans.get(sized, plan)) is _DEPENDS_ON_SIZES:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            recording = Recording()
            plan = _plan_of(recording, module, x, tensors, device or x.device)
            self._plans[sized if recording.reads_sizes else key] = plan
        return plan

    def __reduce__(self) -> Any:
        return type(self), ()


def may_be_a_norm(module: nn.Module) -> bool:
    """A quick test, which spares most modules the recording."""
    forward = type(module).forward
    if has_children(module) or not inspect.isfunction(forward) or isinstance(module, torch.jit.ScriptModule):
        return False
    return isinstance(module, nn.RMSNorm) or not forward.__module__.startswith("torch.")


def _plan_of(
    recording: Recording, module: nn.Module, x: Tensor, tensors: dict[str, Tensor], device: Any
) -> Plan | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            recording.run(module, x, tensors, device)
    except Exception:  # Anyone's code has run on tensors without data.
        return None
    graph = recording.graph
    fusion.sweep(graph, fusion.TIDYING)
    if not all(node.users for node in graph.nodes if node.op.startswith("call")):
        return None
    stock_passes = _passes_over_x(graph)
    is_composite = any(operation(node) == "rms_norm" for node in stock_passes)
    fusion.sweep(graph, fusion.NORMS)
    steps = [node for node in _passes_over_x(graph) if cast_source(node) is None]
    if len(steps) != 1 or not is_step(steps[0], norm_step):
        return None
    plain = _as_plain_norm(graph, steps[0], list(tensors))
    fusion.fuse(graph)
    if not is_composite and len(_passes_over_x(graph)) >= len(stock_passes):
        return Plan(None, plain)
    take_shortcuts(graph)
    return Plan(GraphModule(nn.Module(), graph).forward, plain)


def _passes_over_x(graph: Graph) -> list[Node]:
    """The nodes that compute on x or on what has been made from it."""
    reached = {next(iter(graph.nodes))}
    for node in graph.nodes:
        if node.op != "output" and not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    views = ("getitem", "permute")
    return [
        node
        for node in reached
        if node.op != "placeholder" and operation(node) not in views and not is_reshape(node)
    ]


def _as_plain_norm(graph: Graph, step: Node, names: list[str]) -> PlainNorm | None:
    x, *inputs = graph.find_nodes(op="placeholder")
    given: Any = step.kwargs
    name_of, value = dict(zip(inputs, names, strict=True)), traced_value(step)
    affine = {role: unwidened(given[role]) for role in ("weight", "bias") if given.get(role) is not None}
    if step.next.op != "output" or unwidened(given["x"]) is not x or not value.is_contiguous():
        return None
    if not all(node in name_of for node in affine.values()):
        return None
    return PlainNorm(
        given["norm"], given["eps"], {role: name_of[node] for role, node in affine.items()}, value.dtype
    )
