"""Runs a user's step again and again, each time from the same state, and in the end puts that state back."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from normkit.tools.compare.watching import Watcher, tensors_in
from normkit.tools.compare.without_values import ShapesOnly, is_hollow

Gradients = dict[str, Tensor]


class Trial(NamedTuple):
    loss: Tensor
    seconds: float


class Trials(ExitStack):
    """The copies of the parameters are kept on the host, where there is room for them."""

    def __init__(self, model: nn.Module, step: Callable[[nn.Module], Tensor], *, has_values: bool) -> None:
        super().__init__()
        self.model, self._step, self.has_values = model, step, has_values
        devices = (tensor.device for tensor in _tensors_of(model) if not (tensor.is_cpu or tensor.is_meta))
        self.device = next(devices, torch.device("cpu"))
        self._resets: dict[object, Callable[[], object]] = {}
        self._earlier_gradients = WeakIdKeyDictionary()

    def __enter__(self) -> "Trials":
        self._resets["random"] = partial(random.setstate, random.getstate())
        self._resets["numpy"] = partial(np.random.set_state, np.random.get_state())
        self._resets["torch"] = partial(torch.set_rng_state, torch.get_rng_state())
        if self.device.type != "cpu":
            module = torch.get_device_module(self.device)
            self._resets["device"] = partial(
                module.set_rng_state, module.get_rng_state(self.device), self.device
            )
        for tensor in _tensors_of(self.model):
            self._keep_values(tensor)
        for tensor in self.model.parameters():
            self._adopt(tensor)
        self.callback(self._give_gradients_back)
        self.enter_context(register_optimizer_step_pre_hook(self._keep_optimizer))
        return self

    def run(
        self, watcher: Watcher | None = None, after_backward: Callable[[Gradients], object] | None = None
    ) -> Trial:
        """``after_backward`` sees the parameters' gradients before an optimiser can clear them."""
        stock_backward, depth, has_run = torch.autograd.backward, 0, False

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal depth, has_run
            # A reentrant checkpoint runs a backward of its own inside this one.
            if watcher is not None and not depth:
                for leaf in _leaves(tensors if isinstance(tensors, list | tuple) else [tensors]):
                    self._adopt(leaf)
            depth, has_run = depth + 1, True
            try:
                stock_backward(tensors, *args, **kwargs)
            finally:
                depth -= 1
            if after_backward is not None and not depth:
                parameters = self.model.named_parameters()
                after_backward({name: tensor.grad for name, tensor in parameters if tensor.grad is not None})

        with ExitStack() as stack:
            stack.callback(self._reset)
            for module in self.model.modules():
                stack.enter_context(_keeping_its_tensors(module))
            stack.enter_context(mock.patch.object(torch.autograd, "backward", backward))
            if watcher is not None:
                stack.enter_context(_Generators(self._resets) if self.has_values else ShapesOnly())
            self.synchronize()
            start = time.perf_counter()
            with watcher or nullcontext():
                loss = _checked(self._step(self.model))
                if loss.requires_grad and not has_run:
                    loss.backward()  # type: ignore[no-untyped-call]
            self.synchronize()
            return Trial(loss.detach(), time.perf_counter() - start)

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize(self.device)

    def _reset(self) -> None:
        for reset in reversed(self._resets.values()):
            reset()
        for leaf in self._earlier_gradients:
            leaf.grad = None

    def _keep_values(self, tensor: Tensor) -> None:
        if (
            id(tensor) not in self._resets
            and not tensor.is_meta
            and (self.has_values or not is_hollow(tensor))
        ):
            values = tensor.detach().to("cpu", copy=True)
            # Through .data, so that a graph which the user has yet to backpropagate sees no change.
            self._resets[id(tensor)] = lambda: tensor.data.copy_(values)

    def _keep_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer in self._resets:
            return
        groups = [(group, dict(group)) for group in optimizer.param_groups]
        state = {parameter: dict(entries) for parameter, entries in optimizer.state.items()}
        for tensor in tensors_in([optimizer.param_groups, state]):
            self._keep_values(tensor)

        def reset() -> None:
            optimizer.state.clear()
            optimizer.state.update({parameter: dict(entries) for parameter, entries in state.items()})
            for group, entries in groups:
                group.update(entries)

        self._resets[optimizer] = reset

    def _adopt(self, leaf: Tensor) -> None:
        if leaf not in self._earlier_gradients:
            self._earlier_gradients[leaf], leaf.grad = leaf.grad, None

    def _give_gradients_back(self) -> None:
        for leaf, gradient in self._earlier_gradients.items():
            leaf.grad = gradient


class _Generators(Watcher):
    """Finds those that the step names itself. The resets run last to first, so the first state seen wins."""

    def __init__(self, resets: dict[object, Callable[[], object]]) -> None:
        super().__init__()
        self._resets = resets

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for given in (*args, *kwargs.values()):
            if type(given) is torch.Generator:
                self._resets[object()] = partial(given.set_state, given.get_state())
        return operator(*args, **kwargs)


def _tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@contextmanager
def _keeping_its_tensors(module: nn.Module) -> Iterator[None]:
    """A module that replaces a tensor, such as a rotary table, also notes its new length. Both go back.

    Other attributes stay, since a wrapper that sets itself up in its first call must remember that it has.
    """
    attributes, buffers = (
        dict(vars(module)),
        dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    )
    try:
        yield
    finally:
        now = vars(module) | dict(module.named_buffers(recurse=False, remove_duplicate=False))
        before = attributes | buffers
        replaced = [
            name for name, value in now.items() if isinstance(value, Tensor) and before.get(name) is not value
        ]
        for name in replaced:
            if name in before or name not in vars(module):
                setattr(module, name, before.get(name))
            else:
                delattr(module, name)
        vars(module).update(attributes if replaced else {"training": attributes["training"]})


def _checked(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        given = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"step must return the loss, a tensor of one element, got {given}")
    return loss


def _leaves(roots: Sequence[Tensor]) -> list[Tensor]:
    """All that a backward from these gives a gradient to: inputs and other models too."""
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        fresh = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= fresh
        nodes += fresh
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]  # type: ignore[attr-defined]
