"""What a call costs the host, beside the stock PyTorch expression that it replaces.

    python benchmarks/host_time.py          # CPU tensors, and tiling
    normkit run benchmarks/host_time.py     # the virtual NPU too

The tensors are tiny, so the time is nearly all overhead. It is the CPU time of the calling thread.
"""

import ctypes
import random
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import normkit
from normkit import aclnn, native
from normkit.aclnn import host
from normkit.ops import OPERATORS, Operator

ROUNDS, CALLS = 31, 100
WIDTH = 16
ROWS, SAMPLE, HEADS, TABLE = (2, 4, WIDTH), (2, WIDTH), (2, 2, 2, WIDTH), (2, 1, WIDTH)

Step = Callable[[], object]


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
    x = functional.rms_norm(x, (WIDTH,), weight, 1e-6)
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-second, first], -1).flatten(-2) * sin


# Each function's operands, normkit's call and the stock expression.
FUNCTIONS = {
    "ada_layer_norm": ((ROWS, SAMPLE, SAMPLE), normkit.ada_layer_norm, stock_ada),
    "rms_norm": (
        (ROWS, (WIDTH,)),
        lambda x, weight: normkit.rms_norm(x, (WIDTH,), weight, 1e-6),
        lambda x, weight: functional.rms_norm(x, (WIDTH,), weight, 1e-6),
    ),
    "norm_rope": ((HEADS, TABLE, TABLE, (WIDTH,)), normkit.norm_rope, stock_norm_rope),
    "residual_norm": ((ROWS, ROWS, SAMPLE, SAMPLE, SAMPLE), normkit.residual_norm, stock_residual_norm),
    "layer_norm": (
        (ROWS, (WIDTH,), (WIDTH,)),
        lambda x, weight, bias: normkit.layer_norm(x, (WIDTH,), weight, bias),
        lambda x, weight, bias: functional.layer_norm(x, (WIDTH,), weight, bias),
    ),
    "gated_residual": ((ROWS, ROWS, SAMPLE), normkit.gated_residual, stock_residual),
}


def make_step(function: Callable[..., object], shapes: tuple, device: str, backward: bool) -> Step:
    torch.manual_seed(0)
    operands = [torch.randn(shape).to(device).requires_grad_(backward and shape != TABLE) for shape in shapes]
    if not backward:
        return partial(function, *operands)
    inputs, grad = [t for t in operands if t.requires_grad], torch.randn(shapes[0]).to(device)

    def step() -> object:
        outputs = function(*operands)
        return torch.autograd.grad(outputs, inputs, (grad, grad) if isinstance(outputs, tuple) else grad)

    return step


def micros(step: Step, settle: Step) -> float:
    start = time.thread_time()
    for _ in range(CALLS):
        step()
    elapsed = time.thread_time() - start
    settle()
    return elapsed / CALLS * 1e6


def compare(name: str, backward: bool, on_npu: bool) -> str:
    shapes, ours, stock = FUNCTIONS[name]
    on_cpu = make_step(ours, shapes, "cpu", backward)
    contenders: list[tuple[Step, Callable[[], AbstractContextManager[object]]]] = [
        (make_step(stock, shapes, "cpu", backward), nullcontext),
        (on_cpu, nullcontext),
        (on_cpu, native.paused),
    ]
    if on_npu:
        contenders.append((make_step(ours, shapes, "npu", backward), nullcontext))
    for step, block in contenders[1:]:
        with block():
            torch.testing.assert_close(step(), contenders[0][0](), rtol=1e-4, atol=1e-4, check_device=False)
    drop_tasks = ctypes.CDLL("libascendcl.so").ascsim_acl_drop_tasks if on_npu else bool
    drop_tasks(True)
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([])
        for step, block in contenders:
            with block():
                rounds[-1].append(micros(step, torch.npu.synchronize if on_npu else tuple))
    drop_tasks(False)
    ratios = [
        statistics.median(times[index] / times[0] for times in rounds) for index in range(1, len(contenders))
    ]
    cells = [
        f"`{name}`",
        "yes" if backward else "no",
        f"{statistics.median(times[0] for times in rounds):.1f}",
    ]
    return " | ".join(["", *cells, *(f"{ratio:.2f}" for ratio in ratios), ""]).strip()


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
    print("\n| Operator | Median, us | 90th percentile, us |\n|---|--:|--:|")
    for name, samples in times.items():
        print(
            f"| `{name}` | {statistics.median(samples):.1f} | {statistics.quantiles(samples, n=10)[-1]:.1f} |"
        )


def main() -> None:
    native.build_now()
    on_npu = aclnn.npu_status() is None and aclnn.npu_name().startswith("a virtual")
    torch.set_num_threads(1)
    print("| Function | Backward | Stock, us | Native | Python path |" + " Virtual NPU |" * on_npu)
    print("|---|---|--:|--:|--:|" + "--:|" * on_npu)
    # Autograd would hand an NPU's backward to another thread, whose time would not be counted.
    with torch.autograd.set_multithreading_enabled(False):
        for backward in (False, True):
            for name in FUNCTIONS:
                print(compare(name, backward, on_npu), flush=True)
    print_tiling_times()


if __name__ == "__main__":
    main()
