"""How much memory a call takes."""

import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


def saved_bytes(forward: Callable[[], object]) -> int:
    """The size of the distinct tensors that autograd keeps for the backward, inputs included."""
    saved: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> Tensor:
        saved[tensor.data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    return sum(tensor.nbytes for tensor in saved.values())


def peak_bytes(run: Callable[[], object], device: str) -> int:
    """The most that PyTorch's allocator holds during the call, beyond what it held before."""
    if device != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        run()
        return int(module.max_memory_allocated() - before)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else each start and stop is logged.
    profiler: Any = torch.autograd.profiler.profile
    with profiler(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
