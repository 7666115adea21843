"""Oracles and assertions that tests of every folder share."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

import normkit
from normkit import cpu
from normkit.tools.cases.case import judge, on_cpu_as
from normkit.tools.cases.gated_norm import ACTIVATIONS

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def randn(*shape, dtype=torch.float32, mean=0.0, std=1.0):
    return (torch.randn(shape) * std + mean).to(dtype)


def over_tokens(t, x):
    return t.unsqueeze(-2) if t.dim() == x.dim() - 1 else t


def ada_formula(x, scale, shift=None, weight=None, bias=None, eps=1e-5, norm="layer", scale_offset=1.0, **_):
    """Adaptive layer norm on PyTorch's own norms."""
    function = torch.nn.functional.layer_norm if norm == "layer" else torch.nn.functional.rms_norm
    out = function(x, x.shape[-1:], eps=eps)
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    out = out if scale is None else out * (scale_offset + over_tokens(scale, x))
    return out if shift is None else out + over_tokens(shift, x)


def gated_formula(x, y, gate=None):
    return x + (y if gate is None else over_tokens(gate, x) * y)


def residual_formula(x, y, gate=None, scale=None, *rest, stored=None, **options):
    """``stored`` is the sum as it was rounded. That is normalised, but the gradient passes through."""
    total = gated_formula(x, y, gate)
    rows = total if stored is None else total + (stored.to(total) - total).detach()
    return ada_formula(rows, scale, *rest, **options), total


def rope_formula(
    x,
    cos,
    sin,
    weight=None,
    bias=None,
    eps=1e-6,
    norm="rms",
    interleaved=True,
    rotary_dim=None,
    across_heads=False,
):
    """The norm and the rotation as models spell them."""
    if norm is not None:
        x = ada_formula(x.flatten(-2) if across_heads else x, None, None, weight, bias, eps, norm).view_as(x)
    width = rotary_dim or x.shape[-1]
    cos, sin = (
        t if t.shape[-1] == width else t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1)
        for t in (cos.to(x.dtype), sin.to(x.dtype))
    )
    head = x[..., :width]
    if interleaved:
        first, second = head.unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([-second, first], -1).flatten(-2)
    else:
        first, second = head.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([head * cos + turned * sin, x[..., width:]], -1)


def activation_formula(x, gate, activation="silu", gate_first=True):
    if gate is None:
        gate, x = x.chunk(2, -1)[:: 1 if gate_first else -1]
    return x * ACTIVATIONS[activation](gate)


def gated_rms_formula(x, gate, weight=None, eps=1e-6, activation="silu"):
    return activation_formula(ada_formula(x, None, None, weight, None, eps, "rms"), gate, activation)


def forward_backward(function, tensors, dy):
    """The output or outputs, then the gradient of each tensor that is not None."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in tensors]
    out = function(*leaves)
    outputs = [t.detach() for t in (out if isinstance(out, tuple) else [out])]
    return [*outputs, *torch.autograd.grad(out, [t for t in leaves if t is not None], dy)]


def assert_errors_pass(errors, context=""):
    failed = {name: error for name, error in errors.items() if not error.passed}
    assert not failed, f"{failed} {context}"


def assert_differentiates_like(function, formula, tensors, dy=None, out_dtype=None):
    """The outputs and each gradient keep the accuracy rule against float64 autograd of the formula.

    A function of several outputs needs a tuple for dy.
    """
    dy = randn(*tensors[0].shape, dtype=out_dtype or tensors[0].dtype) if dy is None else dy
    dys = dy if isinstance(dy, tuple) else (dy,)
    results = forward_backward(function, tensors, dys)
    named = {f"output {i}": t for i, t in enumerate(dys)}
    named |= {f"gradient {i}": t for i, t in enumerate(tensors) if t is not None}
    assert [result.dtype for result in results] == [t.dtype for t in named.values()]
    errors = judge(
        list(named),
        results,
        lambda dtype: forward_backward(formula, on_cpu_as(tensors, dtype), on_cpu_as(dys, dtype)),
    )
    assert_errors_pass(errors, [None if t is None else (t.dtype, t.shape, t.stride()) for t in tensors])
    return results


def assert_ada_is_right(*tensors, dy=None, **options):
    return assert_differentiates_like(
        lambda *args: normkit.ada_layer_norm(*args, **options),
        lambda *args: ada_formula(*args, **options),
        tensors,
        dy,
        options.get("out_dtype"),
    )


def assert_residual_is_right(*tensors, dy=None, **options):
    x = tensors[0]
    stored = normkit.residual_norm(*tensors, **options)[1]
    return assert_differentiates_like(
        lambda *args: normkit.residual_norm(*args, **options),
        lambda *args: residual_formula(*args, stored=stored, **options),
        tensors,
        dy or (randn(*x.shape, dtype=options.get("out_dtype") or x.dtype), randn(*x.shape, dtype=x.dtype)),
    )


def assert_rope_is_right(x, cos, sin, *affine, dy=None, **options):
    return assert_differentiates_like(
        lambda x, *args: normkit.norm_rope(x, cos, sin, *args, **options),
        lambda x, *args: rope_formula(x, cos, sin, *args, **options),
        (x, *affine),
        dy,
    )


def assert_gates_are_right(x, gate, activation):
    """As two tensors, as the halves of one in both orders, and after a norm."""
    joint, weight = torch.cat([x, gate.to(x.dtype)], -1), randn(x.shape[-1], dtype=gate.dtype)
    for function, formula, tensors, options in (
        (normkit.gated_activation, activation_formula, (x, gate), {}),
        (normkit.gated_activation, activation_formula, (joint, None), {"gate_first": True}),
        (normkit.gated_activation, activation_formula, (joint, None), {"gate_first": False}),
        (normkit.gated_rms_norm, gated_rms_formula, (x, gate, weight), {}),
    ):
        both = (partial(each, activation=activation, **options) for each in (function, formula))
        assert_differentiates_like(*both, tensors, randn(*x.shape, dtype=x.dtype))


def ada_inputs(*shape, dtype=torch.float32, per_token=False):
    """x, scale, shift, weight and bias."""
    modulation = shape if per_token else (*shape[:-2], shape[-1])
    return (
        randn(*shape, dtype=dtype, mean=0.5, std=2.0),
        randn(*modulation, dtype=dtype, std=0.5),
        randn(*modulation, dtype=dtype),
        randn(shape[-1], dtype=dtype, mean=1.0, std=0.3),
        randn(shape[-1], dtype=dtype),
    )


def saved_by(function, *args):
    """The result, and the tensors that autograd keeps for the backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(*args), saved


def same_bits(first, second):
    def as_bytes(tensor):
        return tensor.contiguous().view(-1).view(torch.uint8)

    return all(torch.equal(as_bytes(a), as_bytes(b)) for a, b in zip(first, second, strict=True))


@contextmanager
def use_instruction_set(name):
    previous = cpu.instruction_set()
    cpu.choose_instruction_set(name)
    try:
        yield
    finally:
        cpu.choose_instruction_set(previous)


def run_interpreter(*arguments, env=None, timeout=None):
    """Run a fresh interpreter, which must succeed, and return what it prints."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_python(code, timeout=120):
    return run_interpreter("-c", code, timeout=timeout)


def environment_with_dev_programs():
    """With cmake, clang-tidy and the like on PATH, though their virtual environment is not activated."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
