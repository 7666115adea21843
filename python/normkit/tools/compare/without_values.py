"""Runs a step whose tensors are on the meta device, as if they were on the CPU, and computes nothing.

The meta device itself would count another step: it has no autocast and no fused attention, and a model cannot
read a position or a mask on it. So each meta tensor becomes a hollow one: a CPU tensor whose memory is only
reserved, and reads as zeros. What a step makes without any hollow tensor, such as a mask, is computed.
"""

import gc
import mmap
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from normkit._torch_internals.eager import accelerator
from normkit.patching.operands import is_ordinary
from normkit.tools.compare.dispatcher import (
    Watcher,
    is_view,
    name_of,
    npu_gradients_on_cpu,
    swap_contents,
    tensors_in,
    tree_map_only,
)

_MAP_NORESERVE = 0x4000
# A larger integer tensor is a quantised weight, and no model branches on it.
_MOST_INDICES = 1 << 24

_hollow: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_made_up: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""Indices and masks that had no values, and what is computed from them."""


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, int(tensor.storage_offset()))

    def span(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else self.offset + last + 1

    def on_meta(self) -> Tensor:
        memory = torch.empty(self.span(), dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset)

    def on_cpu(self, fill: int = 0) -> Tensor:
        """Hollow, unless it holds indices: a model may branch on those, so each is ``fill``."""
        is_index = (
            not (self.dtype.is_floating_point or self.dtype.is_complex) and self.span() <= _MOST_INDICES
        )
        if is_index or not self.span():
            memory = torch.full((self.span(),), fill, dtype=self.dtype, device="cpu").untyped_storage()
            _made_up.add(memory)
        else:
            pages = mmap.mmap(-1, self.span() * self.dtype.itemsize, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            memory = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
            _hollow.add(memory)
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(
            memory, self.offset, self.shape, self.strides
        )


def is_hollow(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _hollow


def _live_tensors() -> list[Tensor]:
    """A tensor that only autograd holds may belong to C++, and swapping it then corrupts memory.

    Reading a TensorWeakRef hands it back to Python.
    """
    return [TensorWeakRef(found)() for found in gc.get_objects() if is_ordinary(found)]


@contextmanager
def without_values() -> Iterator[None]:
    """It takes every meta tensor of the process, since a step finds its inputs in any way that Python has."""
    if (device := accelerator()) is not None and torch.is_autocast_enabled(device.type):
        raise ValueError("for a model on the meta device, enter autocast inside step, not round compare")
    swapped, make_autocast = [], torch.autocast.__init__

    @wraps(make_autocast)
    def autocast_on_cpu(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        make_autocast(self, "cpu", *args, **kwargs)

    try:
        torch.clear_autocast_cache()
        for tensor in [tensor for tensor in _live_tensors() if tensor.is_meta]:
            twin = _off_meta(tensor).requires_grad_(tensor.requires_grad)
            swap_contents(tensor, twin)
            swapped.append((tensor, twin))
        with mock.patch.object(torch.autocast, "__init__", autocast_on_cpu), npu_gradients_on_cpu():
            yield
    finally:
        while swapped:
            swap_contents(*swapped.pop())
        # A table that the step has cached must not pass for a table of zeros.
        for tensor in [tensor for tensor in _live_tensors() if tensor.is_cpu and _is_left_over(tensor)]:
            swap_contents(tensor, Layout.of(tensor).on_meta())


def _is_left_over(tensor: Tensor) -> bool:
    try:
        return is_hollow(tensor)
    except RuntimeError:  # One of torch.func's wrappers, which has no memory of its own.
        return False


class ShapesOnly(Watcher):
    """Gives hollow results to each operator that reads a hollow tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[object, Any] = {}

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, _off_meta, (args, kwargs))
        given, device = tensors_in((args, kwargs)), kwargs.get("device")
        asks_for_meta, reads_hollow = str(device) == "meta", any(map(is_hollow, given))
        on_cpu = kwargs | {"device": "cpu"} if asks_for_meta else kwargs
        if is_view(operator) or not (reads_hollow or asks_for_meta):
            results = operator(*args, **on_cpu)
            if any(tensor.untyped_storage() in _made_up for tensor in given):
                _made_up.update(tensor.untyped_storage() for tensor in tensors_in(results))
                if torch.Tag.data_dependent_output in operator.tags or name_of(operator) == "nonzero":
                    _warn_of_made_up_values()
            return results
        call = (operator, _described(args), _described(kwargs))
        if call not in self._known:
            self._known[call] = _shapes(operator, args, kwargs | ({"device": "meta"} if device else {}))
        if (shapes := self._known[call]) is None:
            results = operator(*args, **on_cpu)
            if tensors_in(results) and any(tensor.untyped_storage() in _made_up for tensor in given):
                _warn_of_made_up_values()
            return tree_map_only(
                Tensor, lambda t: Layout.of(t).on_cpu() if t.is_floating_point() else t, results
            )
        if not reads_hollow and isinstance(shapes[0], Layout) and not shapes[0].dtype.is_floating_point:
            return operator(*args, **on_cpu)
        results = tree_map_only(Layout, Layout.on_cpu, shapes[0])
        return tree_map_only(_Operand, lambda operand: given[operand.place], results)


@dataclass(frozen=True)
class _Operand:
    """A result that is one of the operands, changed in place."""

    place: int


def _warn_of_made_up_values() -> None:
    warnings.warn(
        "normkit.compare: the step branches on a mask or an index that has no values on the meta device, so "
        "its figures may be those of another step. Make masks, positions and the like on the CPU",
        RuntimeWarning,
        stacklevel=1,
    )


def _off_meta(tensor: Tensor) -> Tensor:
    """With ones, a mask hides no token."""
    return Layout.of(tensor).on_cpu(fill=1) if tensor.is_meta else tensor


def _shapes(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A list of the one result, without its tensors. None if their shapes depend on values."""
    args, kwargs = tree_map_only(Tensor, lambda tensor: Layout.of(tensor).on_meta(), (args, kwargs))
    operands = {id(tensor): _Operand(place) for place, tensor in enumerate(tensors_in((args, kwargs)))}
    try:
        results = operator(*args, **kwargs)
    except RuntimeError:
        return None
    return [tree_map_only(Tensor, lambda tensor: operands.get(id(tensor)) or Layout.of(tensor), results)]


def _described(value: Any) -> Any:
    """An argument as a key. 1, 1.0 and True give results of different dtypes."""
    if isinstance(value, list | tuple | dict):
        return tuple(map(_described, value.items() if isinstance(value, dict) else value))
    return Layout.of(value) if isinstance(value, Tensor) else (type(value), value)
