"""Times a case against PyTorch on a real device."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from normkit.accuracy import Error
from normkit.tools.benchmark import memory
from normkit.tools.benchmark.timing import time_interleaved, time_on_device
from normkit.tools.cases.case import Args, Case, Sampler, Step, forward_backward, unavoidable_bytes

Row = dict[str, Any]


def wrong_outputs(errors: dict[str, Error]) -> list[str]:
    return [name for name, error in errors.items() if not error.passed]


def output_grads(step: Step, args: Args) -> list[Tensor]:
    """A seeded gradient for each of the step's outputs, laid out as that is."""
    result = step.fused(*args)
    outputs = [result] if isinstance(result, Tensor) else result
    sampler = Sampler(outputs[0].shape, outputs[0].dtype, seed=1)
    return [torch.empty_like(output).copy_(sampler.normal(dtype=output.dtype)) for output in outputs]


def floor_of(step: Step, args: Args, grads: Sequence[Tensor]) -> Callable[[], object]:
    """An add and a copy that read and write as many bytes as the step's forward and backward must."""
    passed_on = {grad.data_ptr() for grad in grads}
    results = {t.data_ptr(): t.nbytes for t in forward_backward(step.fused, args, grads)}
    written = sum(size for address, size in results.items() if address not in passed_on)
    read = unavoidable_bytes(args, grads) + memory.saved_bytes(partial(step.fused, *args))
    first = grads[0].new_ones(written // grads[0].element_size())
    second = first.new_ones(min(max(read - written, 0), written) // first.element_size())
    added, copied = first[: len(second)], first[len(second) :]
    return lambda: (added + second, copied.clone())


def measure(case: Case, args: Args, *, rounds: int, compiled: bool, small_pages: bool) -> Row:
    """Check the case, then time it: through autograd if it has a step, else as the bare operator."""
    x = args[0]
    row: Row = {"through": "autograd" if case.step else "operator"}
    contenders: dict[str, Callable[[], object]]
    if step := case.step:
        args, grads = case.trained(args), output_grads(step, args)
        row["wrong"] = wrong_outputs(case.step_errors(step, args, grads))
        functions = {"normkit": step.fused, "eager": step.eager}
        row["saved_bytes"] = {name: memory.saved_bytes(partial(f, *args)) for name, f in functions.items()}
        if compiled and step.compile_peer:
            torch.compiler.reset()  # Else Dynamo gives up on the function after a few shapes.
            functions["compile"] = torch.compile(step.eager, dynamic=False, fullgraph=True)
        if step.npu_peer and x.device.type == "npu":
            functions["torch_npu"] = step.npu_peer
        contenders = {name: partial(forward_backward, f, args, grads) for name, f in functions.items()}
        contenders["floor"] = floor_of(step, args, grads)
    else:
        row["wrong"] = wrong_outputs(case.errors(args, case.run(args)))
        contenders = {"normkit": partial(case.run, args), "eager": case.peer(*args)}
    if row["wrong"]:
        return row
    row["peak_bytes"] = {
        name: memory.peak_bytes(contenders[name], x.device.type) for name in ("normkit", "eager")
    }
    if small_pages:
        contenders["small_pages"] = mock.patch.dict(os.environ, NORMKIT_HUGE_PAGES="0")(contenders["normkit"])
    if x.is_cpu:
        timings = time_interleaved(contenders, rounds)
    else:
        timings, on_host = time_on_device(contenders, rounds, x.device)
        row["host_times"] = {name: asdict(timing) for name, timing in on_host.items()}
    row["times"] = {name: asdict(timing) for name, timing in timings.items()}
    return row
