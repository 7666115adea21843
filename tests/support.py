"""Oracles and assertions that tests of every folder share."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import normkit
from normkit.cases.case import judge, on_cpu_as

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def randn(*shape, dtype=torch.float32, mean=0.0, std=1.0):
    return (torch.randn(shape) * std + mean).to(dtype)


def ada_formula(x, scale, shift=None, weight=None, bias=None, eps=1e-5, norm="layer", scale_offset=1.0, **_):
    """Adaptive layer norm on PyTorch's own norms."""

    def over_tokens(t):
        return t.unsqueeze(-2) if t.dim() == x.dim() - 1 else t

    function = torch.nn.functional.layer_norm if norm == "layer" else torch.nn.functional.rms_norm
    out = function(x, x.shape[-1:], eps=eps)
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    out = out * (scale_offset + over_tokens(scale))
    return out if shift is None else out + over_tokens(shift)


def forward_backward(function, tensors, dy):
    """The output, then the gradient of each tensor that is not None."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in tensors]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, [t for t in leaves if t is not None], dy)]


def assert_errors_pass(errors, context=""):
    failed = {name: error for name, error in errors.items() if not error.passed}
    assert not failed, f"{failed} {context}"


def assert_differentiates_like(function, formula, tensors, dy=None, out_dtype=None):
    """The output and each gradient keep the accuracy rule against float64 autograd of the formula."""
    out_dtype = out_dtype or tensors[0].dtype
    dy = randn(*tensors[0].shape, dtype=out_dtype) if dy is None else dy
    results = forward_backward(function, tensors, dy)
    given = {f"gradient {i}": t for i, t in enumerate(tensors) if t is not None}
    assert [result.dtype for result in results] == [out_dtype, *(t.dtype for t in given.values())]
    errors = judge(
        ["out", *given],
        results,
        lambda dtype: forward_backward(formula, on_cpu_as(tensors, dtype), dy.to(dtype)),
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


def same_bits(first, second):
    def as_bytes(tensor):
        return tensor.contiguous().view(-1).view(torch.uint8)

    return all(torch.equal(as_bytes(a), as_bytes(b)) for a, b in zip(first, second, strict=True))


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
