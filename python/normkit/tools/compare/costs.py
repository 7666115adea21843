"""Counts what each operator of a step costs, and says whose it is."""

import inspect
import linecache
import time
import weakref
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._torch_internals.eager import current_autograd_number, next_autograd_number
from normkit.patching.running import MODULE_OF_NODE
from normkit.tools.compare import rates
from normkit.tools.compare.dispatcher import Watcher, is_view, name_of, tensors_in
from normkit.tools.compare.trials import Gradients, Trials

_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_local_scalar_dense"}
_READ_NOTHING = {
    "zeros_like",
    "ones_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "zero_",
    "fill_",
}
_LOOK_UP = {"embedding", "index", "index_select", "gather"}


class Launch(NamedTuple):
    module: str
    operator: str
    kind: str
    """"products", "attention" or "other"."""
    bytes_moved: int
    seconds: float


@dataclass
class Costs:
    """What one step costs."""

    seconds: float
    peak_bytes: int
    """The most that the step's own tensors hold at once. Parameters and their gradients are left out."""
    each_launch: list[Launch] = field(repr=False)

    @property
    def bytes_moved(self) -> int:
        """Each launch reads its operands and writes its results once."""
        return sum(launch.bytes_moved for launch in self.each_launch)

    @property
    def launches(self) -> int:
        return len(self.each_launch)


def count(trials: Trials) -> Costs:
    counter = _Counting(trials)
    trials.run(counter, counter.memory.leave_out)
    launches = []
    for launch, call in counter.launches:
        parts = rates.on_the_simulator(call) if call else []
        launches += [launch._replace(bytes_moved=moved, seconds=took) for moved, took in parts] or [launch]
    return Costs(sum(launch.seconds for launch in launches), counter.memory.peak(), launches)


class _Counting(Watcher):
    def __init__(self, trials: Trials) -> None:
        super().__init__()
        self.launches: list[tuple[Launch, rates.Call | None]] = []
        self.memory, self._owners, self._trials = _Memory(), _Owners(trials.model), trials

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_view(operator):
            self._owners.now()  # Its backward may copy, and must not be charged to the next module.
            return operator(*args, **kwargs)
        trials, name, start = self._trials, name_of(operator), time.perf_counter()
        results = operator(*args, **kwargs)
        trials.synchronize()
        seconds, given, made = time.perf_counter() - start, tensors_in((args, kwargs)), tensors_in(results)
        if not any(tensor.device == trials.device for tensor in (*given, *made)):
            return results
        self.memory.note(given, made)
        if name not in _NO_LAUNCH:
            read = [] if name in _READ_NOTHING else given[1:] if name == "copy_" else given
            read = [*made, *given[1:]] if name in _LOOK_UP else read
            moved = sum(map(_distinct_bytes, (*read, *made)))
            kind, arithmetic_seconds = rates.arithmetic(operator, args, kwargs, results)
            if not trials.has_values:
                seconds = rates.seconds(moved, arithmetic_seconds)
            call = None if trials.has_values else rates.call_of_ours(operator, args)
            self.launches.append((Launch(self._owners.now(), name, kind, moved, seconds), call))
        return results


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
    return prod(sizes) * tensor.itemsize


class _Memory:
    """Notes each storage as it is made and as it is freed."""

    def __init__(self) -> None:
        self._events: list[tuple[int, int]] = []
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._left_out: set[int | None] = set()

    def note(self, given: list[Tensor], made: list[Tensor]) -> None:
        older = {tensor.untyped_storage() for tensor in given}
        for storage in {tensor.untyped_storage() for tensor in made} - older:
            number = self._numbers[storage] = len(self._events)
            self._events.append((number, storage.nbytes()))
            weakref.finalize(storage, self._events.append, (number, -storage.nbytes()))

    def leave_out(self, gradients: Gradients) -> None:
        self._left_out |= {self._numbers.get(tensor.untyped_storage()) for tensor in tensors_in(gradients)}

    def peak(self) -> int:
        return max(
            accumulate((size for number, size in self._events if number not in self._left_out), initial=0)
        )


class _Owners:
    """The module whose code is running. A node of the backward belongs to the module that made it."""

    def __init__(self, model: nn.Module) -> None:
        self._names: dict[int, str] = {id(module): name for name, module in model.named_modules()}
        self._numbers: list[int] = []
        self._makers: list[str] = []

    def now(self) -> str:
        name, node = self._on_the_stack(), current_autograd_number()
        newest = next_autograd_number() - 1
        # A reentrant checkpoint makes its nodes in the backward.
        if (node is None or name is not None) and (not self._numbers or newest > self._numbers[-1]):
            self._numbers.append(newest)
            self._makers.append(name or "")
        if (
            node is not None
            and name is None
            and (place := bisect_left(self._numbers, node)) < len(self._makers)
        ):
            return self._makers[place]
        return name or ""

    def _on_the_stack(self) -> str | None:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if module_of_node := frame.f_globals.get(MODULE_OF_NODE):
                line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
                return str(module_of_node(line.partition("=")[0].partition(":")[0].strip()))
            # Only this frame's: to read the locals of a forward would keep its tensors alive.
            if frame.f_code.co_name == "_wrapped_call_impl" and id(frame.f_locals["self"]) in self._names:
                return self._names[id(frame.f_locals["self"])]
        return None
