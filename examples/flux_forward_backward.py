"""Adaptive layer norm, forward and backward, at Flux's size: on the simulated NPU and on this CPU.

Prints each result's error against float64 and the time it took. Exits with 1 if a result is wrong.
"""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import normkit
from normkit.accuracy import measure_error
from normkit.benchmark.timing import keep_freed_memory, time_interleaved

BATCH, TOKENS, WIDTH = 1, 4608, 3072
NAMES = ("out", "x.grad", "scale.grad", "shift.grad")


def fused(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return normkit.ada_layer_norm(x, scale, shift, eps=1e-6)


def unfused(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.nn.functional.layer_norm(x, (WIDTH,), eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def forward_backward(function: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, dy)]


def report(title: str, results: list[Tensor], exact: list[Tensor]) -> bool:
    print(f"\n{title}")
    errors = [measure_error(*pair) for pair in zip(results, exact, strict=True)]
    for name, error, expected in zip(NAMES, errors, exact, strict=True):
        print(
            f"  {name:11} largest error {error.largest:8.2e} in values up to {expected.abs().max():5.1f}, "
            f"{error.of_bound:.2f} of the bound: {'ok' if error.passed else 'WRONG'}"
        )
    return all(error.passed for error in errors)


def main() -> int:
    allocator = "warm" if keep_freed_memory() else "default"
    torch.manual_seed(0)
    dy, x = torch.randn(2, BATCH, TOKENS, WIDTH).bfloat16()
    scale, shift = (0.5 * torch.randn(BATCH, 2 * WIDTH)).bfloat16().chunk(2, -1)
    tensors = (dy, x, scale, shift)
    print(f"LayerNorm(x) * (1 + scale) + shift and its gradients, bf16 {list(x.shape)}, against float64.")
    print("The bound is one bf16 rounding plus 1e-5 of the largest value.", flush=True)
    exact = forward_backward(unfused, *(tensor.double() for tensor in tensors))

    start = time.perf_counter()
    with normkit.simulate("Ascend910B1") as run:
        results = forward_backward(fused, *tensors)
    seconds = time.perf_counter() - start
    sim_right = report(
        f"sim: the Ascend C kernels on a simulated {run.soc} ({seconds:.0f} s)", results, exact
    )
    for launch in run.launches:
        print(f"  {launch.op}: {launch.micros:.0f} us modelled on {launch.cores} cores (not an NPU timing)")

    with normkit.use_backend("cpu"):
        title = f"cpu: the SIMD kernels on {torch.get_num_threads()} threads"
        if not (report(title, forward_backward(fused, *tensors), exact) and sim_right):
            return 1
        steps = {
            "normkit": lambda: forward_backward(fused, *tensors),
            "PyTorch": lambda: forward_backward(unfused, *tensors),
        }
        ours, theirs = (timing.millis for timing in time_interleaved(steps, rounds=15).values())
    print(
        f"  forward + backward: {ours:.1f} ms, PyTorch eager {theirs:.1f} ms, "
        f"{theirs / ours:.1f} times as fast (medians, {allocator} allocator)"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
