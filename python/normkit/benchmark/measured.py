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
from normkit.benchmark import memory
from normkit.benchmark.timing import time_interleaved, time_on_device
from normkit.cases.case import Args, Case, Sampler, Step, as_leaf, judge, on_cpu_as

Row = dict[str, Any]


def with_leaves(args: Args) -> Args:
    return tuple(as_leaf(arg) if isinstance(arg, Tensor) else arg for arg in args)


def forward_backward(function: Callable[..., Tensor], args: Args, dy: Tensor) -> list[Tensor]:
    """The output, then the gradient of each tensor in ``args``."""
    out = function(*args)
    return [out.detach(), *torch.autograd.grad(out, [arg for arg in args if isinstance(arg, Tensor)], dy)]


def step_errors(case: Case, step: Step, args: Args, dy: Tensor) -> dict[str, Error]:
    """The errors of normkit's output and gradients against float64 autograd."""

    def peer_in(dtype: torch.dtype) -> Sequence[Tensor]:
        return forward_backward(step.eager, with_leaves(on_cpu_as(args, dtype)), dy.cpu().to(dtype))

    named = zip(case.operator.overload._schema.arguments, args, strict=True)
    names = ["out", *(f"{argument.name}.grad" for argument, arg in named if isinstance(arg, Tensor))]
    return judge(names, forward_backward(step.fused, with_leaves(args), dy), peer_in)


def wrong_outputs(errors: dict[str, Error]) -> list[str]:
    return [name for name, error in errors.items() if not error.passed]


def measure(case: Case, args: Args, *, rounds: int, compiled: bool, small_pages: bool) -> Row:
    """Check the case, then time it: through autograd if it has a step, else as the bare operator."""
    x = args[0]
    row: Row = {"through": "autograd" if case.step else "operator"}
    contenders: dict[str, Callable[[], object]]
    if step := case.step:
        args, dy = with_leaves(args), Sampler(x.shape, x.dtype, seed=1).normal().to(x.device)
        row["wrong"] = wrong_outputs(step_errors(case, step, args, dy))
        functions = {"normkit": step.fused, "eager": step.eager}
        row["saved_bytes"] = {name: memory.saved_bytes(partial(f, *args)) for name, f in functions.items()}
        if compiled and step.compile_peer:
            torch.compiler.reset()  # Else Dynamo gives up on the function after a few shapes.
            functions["compile"] = torch.compile(step.eager, dynamic=False, fullgraph=True)
        contenders = {name: partial(forward_backward, f, args, dy) for name, f in functions.items()}
        contenders["floor"] = lambda: (x.clone(), x + dy)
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
