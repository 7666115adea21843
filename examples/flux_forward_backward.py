"""The fused steps of a Flux block at full size, and a language model's loss, forward and backward.

Each runs on the simulated NPU and on this CPU. Prints each one's error against float64 and the time it took.
Exits with 1 if a result is wrong.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import normkit
from normkit.accuracy import measure_error
from normkit.tools.benchmark.timing import keep_freed_memory, time_interleaved

TOKENS, HEADS, HEAD = 4608, 24, 128
WIDTH, EPS = HEADS * HEAD, 1e-6
LOSS_TOKENS, VOCABULARY = 96, 151936


class Step(NamedTuple):
    title: str
    fused: Callable[..., Any]
    unfused: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    grads: tuple[Tensor, ...]


def modulated_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, (WIDTH,), eps=EPS) * (1 + scale[:, None]) + shift[:, None]


def norm_and_rotation(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = functional.rms_norm(q, (HEAD,), weight, EPS)
    first, second = q.unflatten(-1, (-1, 2)).unbind(-1)
    return (q * cos + torch.stack([-second, first], -1).flatten(-2) * sin).to(q.dtype)


def residual(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return x + gate[:, None] * y


def residual_and_norm(
    x: Tensor, y: Tensor, gate: Tensor, scale: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor]:
    total = stored = residual(x, y, gate)
    if x.dtype == torch.float64:
        # What is normalised is the sum as it is stored: computed in float32, then rounded to bf16.
        stored = total + (total.float().bfloat16() - total).detach()
    return modulated_norm(stored, scale, shift), total


def log_probs_and_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    table = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    return table.gather(-1, targets[:, None])[:, 0], -(table.exp() * table).sum(-1)


def make_steps() -> list[Step]:
    torch.manual_seed(0)
    x, y, grad, other_grad = torch.randn(4, 1, TOKENS, WIDTH).bfloat16()
    gate, scale, shift = (0.5 * torch.randn(1, 3 * WIDTH)).bfloat16().chunk(3, -1)
    q, grad_q = (tensor.unflatten(-1, (HEADS, HEAD)) for tensor in (x, grad))
    weight = (1 + 0.3 * torch.randn(HEAD)).bfloat16()
    angles = torch.arange(TOKENS)[:, None, None] * 1e4 ** -(torch.arange(HEAD) // 2 * 2 / HEAD)
    tables = {"cos": angles.cos(), "sin": angles.sin()}
    logits = (3 * torch.randn(LOSS_TOKENS, VOCABULARY)).bfloat16()
    targets = torch.randint(VOCABULARY, (LOSS_TOKENS,))
    return [
        Step(
            "ada_layer_norm: LayerNorm(x) * (1 + scale) + shift",
            partial(normkit.ada_layer_norm, eps=EPS),
            modulated_norm,
            (x, scale, shift),
            (grad,),
        ),
        Step(
            "norm_rope: RMSNorm of each head of q, then the rotary embedding",
            lambda q, weight: normkit.norm_rope(q, weight=weight, eps=EPS, **tables),
            partial(norm_and_rotation, **tables),
            (q, weight),
            (grad_q,),
        ),
        Step(
            "residual_norm: x + gate * y, then ada_layer_norm of that",
            partial(normkit.residual_norm, eps=EPS),
            residual_and_norm,
            (x, y, gate, scale, shift),
            (grad, other_grad),
        ),
        Step("gated_residual: x + gate * y", normkit.gated_residual, residual, (x, y, gate), (grad,)),
        Step(
            f"token_log_probs: log-probabilities and entropy, for logits of {list(logits.shape)}",
            partial(normkit.token_log_probs, targets=targets, with_entropy=True),
            partial(log_probs_and_entropy, targets=targets),
            (logits,),
            tuple(torch.randn(2, LOSS_TOKENS).bfloat16()),
        ),
    ]


def forward_backward(
    function: Callable[..., Any], step: Step, dtype: torch.dtype = torch.bfloat16
) -> list[Tensor]:
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in step.inputs]
    result = function(*leaves)
    outputs = result if isinstance(result, tuple) else (result,)
    gradients = torch.autograd.grad(outputs, leaves, [grad.to(dtype) for grad in step.grads])
    return [*(output.detach() for output in outputs), *gradients]


def is_right(backend: str, results: list[Tensor], exact: list[Tensor]) -> bool:
    errors = [measure_error(*pair) for pair in zip(results, exact, strict=True)]
    passed, worst = all(error.passed for error in errors), max(error.beyond_rounding for error in errors)
    verdict = "ok" if passed else "WRONG"
    print(f"  {backend}: {verdict}, {len(errors)} results, the worst using {worst:.1%} of the slack")
    return passed


def run(step: Step) -> bool:
    print(f"\n{step.title}", flush=True)
    exact = forward_backward(step.unfused, step, torch.float64)
    start = time.perf_counter()
    with normkit.simulate("Ascend910B1") as simulated:
        results = forward_backward(step.fused, step)
    seconds = time.perf_counter() - start
    right_on_sim = is_right("sim", results, exact)
    launches = ", ".join(f"{launch.op} {launch.micros:.0f} us" for launch in simulated.launches)
    print(f"       modelled: {launches} (simulated in {seconds:.0f} s)")
    with normkit.use_backend("cpu"):
        if not (is_right("cpu", forward_backward(step.fused, step), exact) and right_on_sim):
            return False
        runs = {f: partial(forward_backward, getattr(step, f), step) for f in ("fused", "unfused")}
        ours, theirs = (timing.millis for timing in time_interleaved(runs, rounds=5).values())
    print(f"       measured: {ours:.1f} ms, PyTorch eager {theirs:.1f} ms, {theirs / ours:.1f} times as fast")
    return True


def main() -> int:
    allocator = "warm" if keep_freed_memory() else "default"
    print(f"Four steps at [1, {TOKENS}, {WIDTH}] and a loss, with their gradients, in bf16 against float64.")
    print("A result may be off by one rounding to its dtype, plus a slack of 1e-5 of its largest value.")
    print("sim runs the Ascend C kernels on a simulated Ascend910B1. Its times are not NPU timings.")
    print(f"cpu runs the SIMD kernels on {torch.get_num_threads()} threads (medians, {allocator} allocator).")
    verdicts = [run(step) for step in make_steps()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
