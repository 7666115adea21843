"""Writes down what a small module's forward computes, as a graph like Dynamo's, without running a kernel."""

import copy
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from normkit._torch_internals import only_fake_tensors, set_traced_value
from normkit.patching.graph.nodes import custom_operation, operation

# The forward is stopped at any other operation, so a module that is no norm gets no further.
_ARITHMETIC = (
    *("to", "add", "sub", "mul", "div", "pow", "square", "sqrt", "rsqrt", "reciprocal", "mean", "var"),
    *("layer_norm", "rms_norm", "npu.npu_rms_norm", "normkit.layer_norm_v3", "normkit.row_norm"),
)
_SIZES = ("shape", "size", "numel", "len", "stride")
_FIXED_PROPERTIES = (
    *("dim", "ndim", "dtype", "device", "layout", "is_nested", "is_cpu", "is_cuda", "is_npu"),
    *("is_floating_point", "is_contiguous"),
)
_CONTAINERS = (list, dict, set)


class NotANorm(Exception):
    pass


class Recording(TorchFunctionMode):
    """The graph's inputs are x and then the module's tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.graph, self.reads_sizes = Graph(), False
        self._nodes: dict[int, Node] = {}

    def run(self, module: nn.Module, x: Tensor, tensors: dict[str, Tensor], device: torch.device) -> None:
        """Raises whatever stops the forward. Of the tensors only the shapes, strides and dtypes are read."""
        with only_fake_tensors(), torch.inference_mode(False), torch.enable_grad():
            given = [
                torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
                for tensor in (x, *tensors.values())
            ]
            for number, tensor in enumerate(given):
                self._note(self.graph.placeholder(f"input_{number}"), tensor)
            twin = stand_in(module, dict(zip(tensors, given[1:], strict=True)))
            before = _state(twin)
            with self:
                result = type(module).forward(twin, given[0])
        if _state(twin) != before:
            raise NotANorm("the forward changes its module")
        self.graph.output(self._nodes[id(result)])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name in _SIZES or name in _FIXED_PROPERTIES:
            self.reads_sizes |= name in _SIZES
            return func(*args, **kwargs)
        if name == "contiguous" and args[0].is_contiguous() and not kwargs:
            return args[0]
        is_method = getattr(Tensor, func.__name__, None) is func
        operands = map_aggregate((args, kwargs), lambda a: self._nodes[id(a)] if isinstance(a, Tensor) else a)
        target = name if func.__name__.startswith("__") else func.__name__
        node = self.graph.create_node(
            *(("call_method", target) if is_method else ("call_function", func)), *operands
        )
        if (custom_operation(node) or operation(node)) not in _ARITHMETIC or not torch.is_grad_enabled():
            raise NotANorm(f"the forward calls {name}")
        result = func(*args, **kwargs)
        self._note(node, result)
        return result

    def _note(self, node: Node, value: Any) -> None:
        set_traced_value(node, value)
        self._nodes[id(value)] = node
        for index, part in enumerate(value if isinstance(value, tuple) else ()):
            self._note(self.graph.call_function(getitem, (node, index)), part)


def stand_in(module: nn.Module, tensors: dict[str, Any]) -> nn.Module:
    """A copy of a module without children, with these tensors in place of its own."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, _CONTAINERS) else value
    vars(twin).update(tensors)
    return twin


def _state(module: nn.Module) -> dict[str, Any]:
    def identity(value: Any) -> Any:
        members = value.values() if isinstance(value, dict) else value
        return list(map(id, members)) if isinstance(value, _CONTAINERS) else id(value)

    return {name: identity(value) for name, value in vars(module).items()}
