"""State that a training step changes, kept so that it can be put back. Values are kept on the host."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from normkit.tools.compare.dispatcher import tensors_in
from normkit.tools.compare.without_values import is_hollow


class Snapshot:
    """Of a thing that is kept twice, the first state wins."""

    def __init__(self) -> None:
        self._restorers: dict[object, Callable[[], object]] = {}

    def restore(self) -> None:
        for restore in reversed(self._restorers.values()):
            restore()

    def keep_random_state(self, device: torch.device) -> None:
        self._restorers[random] = partial(random.setstate, random.getstate())
        self._restorers[np] = partial(np.random.set_state, np.random.get_state())
        self._restorers[torch] = partial(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            module = torch.get_device_module(device)
            self._restorers[device] = partial(module.set_rng_state, module.get_rng_state(device), device)

    def keep_generator(self, generator: torch.Generator) -> None:
        self._restorers[object()] = partial(generator.set_state, generator.get_state())

    def keep_values(self, tensor: Tensor) -> None:
        if id(tensor) in self._restorers or tensor.is_meta or any(map(is_hollow, tensors_in(tensor))):
            return
        values = tensor.detach().to("cpu", copy=True)
        # Through .data, so that a graph which the user has yet to backpropagate sees no change.
        self._restorers[id(tensor)] = lambda: tensor.data.copy_(values)

    def keep_entries(self, entries: dict[Any, Any]) -> None:
        self._restorers.setdefault(id(entries), partial(_refill, entries, dict(entries)))

    def keep_state_dict(self, owner: Any) -> None:
        state = copy.deepcopy(owner.state_dict())
        self._restorers[id(owner)] = lambda: owner.load_state_dict(copy.deepcopy(state))

    def keep_optimizer_state(self, optimizer: Optimizer) -> None:
        """Not by its state dict, whose loading would round float32 moments to the parameters' dtype."""
        for entries in (optimizer.state, *optimizer.state.values()):
            self.keep_entries(entries)
            for value in entries.values():
                if isinstance(value, Tensor):
                    self.keep_values(value)


def _refill(entries: dict[Any, Any], earlier: dict[Any, Any]) -> None:
    entries.clear()
    entries.update(earlier)


@contextmanager
def keeping_its_tensors(module: nn.Module) -> Iterator[None]:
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
        vars(module).update({name: attributes[name] for name in attributes if replaced or name == "training"})
