"""What a call costs the host, beside the stock expression that it replaces.

    python benchmarks/host_time.py [npu] [cpu] [tiling]

The tensors are tiny, so the time is nearly all overhead. It is the calling thread's CPU time. `npu` needs
torch-npu and no chip: it runs on the stand-in, where CANN's own operators are empty and no kernel runs.
"""

import ctypes
import gc
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import normkit
from normkit import aclnn, native
from normkit.aclnn import host
from normkit.ops import OPERATORS, Operator
from normkit.tools import virtual

ROUNDS, CALLS = 61, 30
WIDTH = 16
ROWS, SAMPLE, HEADS, TABLE, TARGETS = (2, 4, WIDTH), (2, WIDTH), (2, 2, 2, WIDTH), (1, 2, 1, WIDTH), (2, 4)
BY_HEAD = (2, 3, 2, WIDTH)

Step = Callable[[], object]
Block = Callable[[], AbstractContextManager[object]]


class Function(NamedTuple):
    shapes: Sequence[tuple[int, ...]]
    ours: Callable[..., Any]
    stock: Callable[..., Any]


def stock_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, (WIDTH,), weight, bias)


def stock_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cpu:
        return functional.rms_norm(x, (WIDTH,), weight, 1e-6)
    return torch.ops.npu.npu_rms_norm(x, weight, 1e-6)[0]


def stock_ada(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, (WIDTH,)) * (1 + scale[:, None]) + shift[:, None]


def stock_residual(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return x + gate[:, None] * y


def stock_residual_norm(
    x: Tensor, y: Tensor, gate: Tensor, scale: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor]:
    total = stock_residual(x, y, gate)
    return stock_ada(total, scale, shift), total


def stock_norm_rope(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor) -> Tensor:
    x = stock_rms_norm(x, weight)
    if not x.is_cpu:
        return torch.ops.npu.npu_rotary_mul(x, cos, sin, "interleave")
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-second, first], -1).flatten(-2) * sin


FUNCTIONS = {
    "layer_norm": Function(
        (ROWS, (WIDTH,), (WIDTH,)),
        lambda x, weight, bias: normkit.layer_norm(x, (WIDTH,), weight, bias),
        stock_layer_norm,
    ),
    "rms_norm": Function(
        (ROWS, (WIDTH,)), lambda x, weight: normkit.rms_norm(x, (WIDTH,), weight, 1e-6), stock_rms_norm
    ),
    "ada_layer_norm": Function((ROWS, SAMPLE, SAMPLE), normkit.ada_layer_norm, stock_ada),
    "gated_residual": Function((ROWS, ROWS, SAMPLE), normkit.gated_residual, stock_residual),
    "residual_norm": Function(
        (ROWS, ROWS, SAMPLE, SAMPLE, SAMPLE), normkit.residual_norm, stock_residual_norm
    ),
    "norm_rope": Function((HEADS, TABLE, TABLE, (WIDTH,)), normkit.norm_rope, stock_norm_rope),
    "norm_rope, transposed": Function((BY_HEAD, TABLE, TABLE, (WIDTH,)), normkit.norm_rope, stock_norm_rope),
    "gated_activation": Function(
        (ROWS, ROWS), normkit.gated_activation, lambda x, gate: x * functional.silu(gate)
    ),
    "gated_rms_norm": Function(
        (ROWS, ROWS, (WIDTH,)),
        normkit.gated_rms_norm,
        lambda x, gate, weight: stock_rms_norm(x, weight) * functional.silu(gate),
    ),
    "softmax": Function((ROWS,), normkit.softmax, lambda x: functional.softmax(x, -1)),
    "token_log_probs": Function(
        (ROWS, TARGETS),
        normkit.token_log_probs,
        lambda x, targets: functional.log_softmax(x, -1).gather(-1, targets.unsqueeze(-1)).squeeze(-1),
    ),
}


def make_step(function: Callable[..., Any], shapes: Sequence[Any], device: str, backward: bool) -> Step:
    torch.manual_seed(0)
    operands = [(torch.randint(WIDTH, s) if s == TARGETS else torch.randn(s)).to(device) for s in shapes]
    if shapes[0] == BY_HEAD:  # [B, N, S, D] as a view of [B, S, N, D]
        operands[0] = operands[0].transpose(1, 2)
    if not backward:
        return partial(function, *operands)
    inputs = [t.requires_grad_() for t in operands if t.shape not in (TABLE, TARGETS)]
    grad = torch.randn(TARGETS if TARGETS in shapes else operands[0].shape).to(device)

    def step() -> object:
        outputs = function(*operands)
        return torch.autograd.grad(outputs, inputs, (grad, grad) if isinstance(outputs, tuple) else grad)

    return step


def check(step: Step, function: Function, backward: bool) -> None:
    expected = make_step(function.stock, function.shapes, "cpu", backward)()
    results = step()
    for ours, theirs in zip(
        *((r,) if isinstance(r, Tensor) else r for r in (results, expected)), strict=True
    ):
        # A permuted tensor would reach the CPU through an operator of CANN's, and those are empty.
        memory = ours.as_strided((ours.numel(),), (1,)).cpu()
        torch.testing.assert_close(memory.as_strided(ours.shape, ours.stride()), theirs, rtol=1e-4, atol=1e-4)


def rounds_of(contenders: Sequence[tuple[Step, Block]], settle: Step) -> list[list[float]]:
    """Each contender's microseconds for a call, in each round."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for own, (step, block) in zip(times, contenders, strict=True):
            with block():
                start = time.thread_time()
                for _ in range(CALLS):
                    step()
                own.append((time.thread_time() - start) / CALLS * 1e6)
            settle()
    return times


def ratio(times: list[float], others: list[float]) -> str:
    return f"{statistics.median(a / b for a, b in zip(times, others, strict=True)):.2f}"


def on_cpu(function: Function, backward: bool) -> list[str]:
    ours, stock = (make_step(each, function.shapes, "cpu", backward) for each in function[1:])
    for block in (nullcontext, native.paused):
        with block():
            check(ours, function, backward)
    expression, *paths = rounds_of([(stock, nullcontext), (ours, nullcontext), (ours, native.paused)], tuple)
    return [f"{statistics.median(expression):.1f}", *(ratio(path, expression) for path in paths)]


def on_npu(function: Function, backward: bool) -> list[str]:
    ours, stock = (make_step(each, function.shapes, "npu", backward) for each in function[1:])
    one_operator = make_step(stock_layer_norm, FUNCTIONS["layer_norm"].shapes, "npu", backward)
    check(ours, function, backward)
    drop_tasks = ctypes.CDLL("libascendcl.so").ascsim_acl_drop_tasks
    drop_tasks(True)
    own, *others = rounds_of([(s, nullcontext) for s in (ours, one_operator, stock)], torch.npu.synchronize)
    drop_tasks(False)
    return [f"{statistics.median(own):.1f}", *(ratio(own, times) for times in others)]


def print_table(measure: Callable[[Function, bool], list[str]], *columns: str) -> None:
    native.build_now()
    torch.set_num_threads(1)
    gc.disable()
    print(f"| Function | With backward | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    # Autograd would hand an NPU's backward to another thread, whose time would not be counted.
    with torch.autograd.set_multithreading_enabled(False):
        for backward in (False, True):
            for name, function in FUNCTIONS.items():
                cells = (
                    re.sub(r"^\w+", r"`\g<0>`", name),
                    "yes" if backward else "no",
                    *measure(function, backward),
                )
                print(f"| {' | '.join(cells)} |", flush=True)


def print_npu_tables() -> None:
    """torch_npu reads its settings and finds CANN at the start, so each table has a process of its own."""
    environment = virtual.environment()
    environment["LD_LIBRARY_PATH"] = f"{aclnn.TOOLKIT}/timing:{environment['LD_LIBRARY_PATH']}"
    for level in [os.environ["TASK_QUEUE_ENABLE"]] if "TASK_QUEUE_ENABLE" in os.environ else "12":
        print(f"TASK_QUEUE_ENABLE={level}\n", flush=True)
        command = sys.executable, __file__, "--on-the-stand-in"
        subprocess.run(command, env={**environment, "TASK_QUEUE_ENABLE": level}, check=True)


def tiling_micros(operator: Operator, arguments: tuple) -> float:
    """The operator's tiling function, which is its checks and its planner, as the stand-in times it."""
    call, count = operator.arguments(*arguments), operator.input_count
    host.tile(
        operator.op_type, [None if t is None else (t.shape, t.dtype) for t in call[:count]], call[count:]
    )
    read = aclnn.sim_library().ascsim_host_last_tiling_micros
    read.restype = ctypes.c_double
    return read()


def print_tiling_times() -> None:
    draw, operators = random.Random(0), {operator.name: operator for operator in OPERATORS}
    times: dict[str, list[float]] = {}
    empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    for _ in range(200):
        batch, tokens, heads = draw.randint(1, 2), draw.randint(256, 8192), draw.randint(8, 40)
        x, row = empty(batch, tokens, heads * 128), empty(batch, 1, heads * 128)
        q, table, weight = x.view(batch, tokens, heads, 128), torch.empty(1, tokens, 1, 128), empty(128)
        rstd, head_rstd = torch.empty(batch, tokens, 1), torch.empty(batch, tokens, heads, 1)
        calls = {
            "row_norm": (x, x, row, row, row),
            "row_norm_grad": (x, x, x, rstd, rstd, x, row, row, None, None, 1.0, [1], x.dtype, x.dtype),
            "norm_rope": (q, table, table, weight),
            "norm_rope_grad": (q, table, table, q, head_rstd, None, weight),
        }
        for name, given in calls.items():
            times.setdefault(name, []).append(tiling_micros(operators[name], given))
    print("| Operator | Median, us | 90th percentile, us |\n|---|--:|--:|")
    for name, samples in times.items():
        print(
            f"| `{name}` | {statistics.median(samples):.1f} | {statistics.quantiles(samples, n=10)[-1]:.1f} |"
        )


PARTS = {
    "npu": print_npu_tables,
    "cpu": partial(print_table, on_cpu, "Stock, us", "Native path", "Python path"),
    "tiling": print_tiling_times,
}

if __name__ == "__main__":
    if sys.argv[1:] == ["--on-the-stand-in"]:
        print_table(on_npu, "normkit, us", "Over one operator", "Over the expression")
    elif set(sys.argv[1:]) <= set(PARTS):
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
            print()
    else:
        sys.exit(__doc__)
