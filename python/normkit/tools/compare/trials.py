"""Runs a user's step again and again, each time from the same state, and in the end puts that state back."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from normkit.tools.compare.dispatcher import Watcher, uncompiled
from normkit.tools.compare.snapshot import Snapshot, keeping_its_tensors
from normkit.tools.compare.without_values import ShapesOnly

Gradients = dict[str, Tensor]


class Trial(NamedTuple):
    loss: Tensor
    seconds: float


class Trials:
    def __init__(self, model: nn.Module, step: Callable[[nn.Module], Tensor], *, has_values: bool) -> None:
        self.model, self._step, self.has_values = model, step, has_values
        devices = (tensor.device for tensor in _tensors_of(model) if not (tensor.is_cpu or tensor.is_meta))
        self.device = next(devices, torch.device("cpu"))
        self._after_each, self._at_the_end = Snapshot(), Snapshot()
        self._earlier_gradients = WeakIdKeyDictionary()
        self._stepped: list[Optimizer] = []

    @contextmanager
    def warmed_up(self) -> Iterator["Trials"]:
        """A first step does work that no other does, and shows which tensors and generators the step uses."""
        try:
            self._keep_what_is_known()
            with register_optimizer_step_pre_hook(self._note_optimizer):
                self.run(_FindingGenerators(self._after_each))
                # As in a real run, an optimiser makes its state only once.
                for optimizer in self._stepped:
                    self._after_each.keep_optimizer_state(optimizer)
                yield self
        finally:
            self._at_the_end.restore()
            for leaf, gradient in self._earlier_gradients.items():
                leaf.grad = gradient

    def run(
        self, watcher: Watcher | None = None, after_backward: Callable[[Gradients], object] | None = None
    ) -> Trial:
        """``after_backward`` sees the parameters' gradients before an optimiser can clear them."""
        stock_backward, depth, has_run = torch.autograd.backward, 0, False

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal depth, has_run
            # A reentrant checkpoint runs a backward of its own inside this one.
            if isinstance(watcher, _FindingGenerators) and not depth:
                self._set_gradients_aside(
                    _leaves(tensors if isinstance(tensors, list | tuple) else [tensors])
                )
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
                stack.enter_context(keeping_its_tensors(module))
            stack.enter_context(mock.patch.object(torch.autograd, "backward", backward))
            stack.enter_context(uncompiled() if watcher else nullcontext())
            stack.enter_context(nullcontext() if self.has_values else ShapesOnly())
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

    def _keep_what_is_known(self) -> None:
        self._after_each.keep_random_state(self.device)
        for tensor in _tensors_of(self.model):
            self._after_each.keep_values(tensor)
        self._set_gradients_aside(list(self.model.parameters()))
        # The step may use any of these, and none tells anyone when it is used.
        for found in gc.get_objects():
            if issubclass(type(found), LRScheduler | torch.amp.GradScaler):
                self._after_each.keep_state_dict(found)
            elif issubclass(type(found), Optimizer):
                for group in getattr(found, "param_groups", ()):
                    self._after_each.keep_entries(group)
                    self._set_gradients_aside(group["params"])

    def _note_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer not in self._stepped:
            self._stepped.append(optimizer)
            self._at_the_end.keep_optimizer_state(optimizer)
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    self._after_each.keep_values(parameter)

    def _set_gradients_aside(self, leaves: list[Tensor]) -> None:
        for leaf in leaves:
            if leaf not in self._earlier_gradients:
                if leaf.grad is not None:  # It may lie in a bucket of DDP's, which each step fills.
                    self._at_the_end.keep_values(leaf.grad)
                self._earlier_gradients[leaf], leaf.grad = leaf.grad, None

    def _reset(self) -> None:
        self._after_each.restore()
        for leaf in self._earlier_gradients:
            leaf.grad = None
        # Inside the user's own autocast block, the next run would find the weights cast already.
        torch.clear_autocast_cache()


class _FindingGenerators(Watcher):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for given in (*args, *kwargs.values()):
            if type(given) is torch.Generator:
                self._snapshot.keep_generator(given)
        return operator(*args, **kwargs)


def _tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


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
