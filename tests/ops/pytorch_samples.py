"""Runs PyTorch's own OpInfo and module samples through the drop-ins, and prints how many it ran.

It needs a process of its own, since importing PyTorch's test library freezes global flags.
"""

import json
from collections import Counter
from itertools import product

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import normkit

FUNCTIONS = {
    "nn.functional.layer_norm": normkit.layer_norm,
    "nn.functional.rms_norm": normkit.rms_norm,
    "softmax": normkit.softmax,
    "log_softmax": normkit.log_softmax,
}
MODULES = {
    torch.nn.LayerNorm: normkit.nn.LayerNorm,
    torch.nn.RMSNorm: normkit.nn.RMSNorm,
    **dict.fromkeys(
        (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d), normkit.nn.SyncBatchNorm
    ),
}
TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 0.07, torch.complex64: 2e-4}


def assert_agree(ours, theirs, leaves, dtype, sample):
    grad, tolerance = torch.randn_like(theirs), TOLERANCES[dtype]
    results = [
        [out, *torch.autograd.grad(out, tensors, grad)]
        for out, tensors in zip((ours, theirs), leaves, strict=True)
    ]
    for actual, expected in zip(*results, strict=True):
        size = max(expected.abs().max().item(), 1) if expected.numel() else 1
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=tolerance * size, msg=lambda text: f"{text}\n{sample}"
        )
    assert ours.numel() == 0 or ours.is_contiguous() == theirs.is_contiguous(), sample


def check_function(info, dtype):
    for sample in info.sample_inputs("cpu", dtype, requires_grad=True):
        if sample.kwargs.get("eps", 0) < 0:
            continue
        for variant in (sample, sample.noncontiguous()):
            args = variant.input, *variant.args
            leaves = [t for t in (*args, *variant.kwargs.values()) if isinstance(t, torch.Tensor)]
            results = (function(*args, **variant.kwargs) for function in (FUNCTIONS[info.name], info.op))
            assert_agree(*results, (leaves, leaves), dtype, variant)
            yield info.name


def check_module(info, dtype):
    for sample in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=True):
        made_from = sample.constructor_input
        ours, theirs = (
            kind(*made_from.args, **made_from.kwargs).to(dtype)
            for kind in (MODULES[info.module_cls], info.module_cls)
        )
        ours.load_state_dict(theirs.state_dict())
        (x,) = sample.forward_input.args
        assert_agree(
            ours(x), theirs(x), ([x, *ours.parameters()], [x, *theirs.parameters()]), dtype, sample.desc
        )
        yield info.module_cls.__name__


def check_refusals(info):
    for refused in info.error_inputs("cpu") if info.error_inputs_func else ():
        sample = refused.sample_input
        try:
            FUNCTIONS[info.name](sample.input, *sample.args, **sample.kwargs)
        except (TypeError, ValueError):
            continue
        raise AssertionError(f"{info.name} took {sample}")


if __name__ == "__main__":
    torch.manual_seed(0)
    counts = Counter()
    for backend, dtype in product(("cpu", "sim"), TOLERANCES):
        with normkit.use_backend(backend):
            for info in op_db:
                # Those of softmax with a dtype take any input, and PyTorch warns of a complex one.
                if (
                    info.name in FUNCTIONS
                    and dtype in info.dtypes
                    and not (dtype.is_complex and "softmax" in info.name)
                ):
                    counts.update(check_function(info, dtype))
                    check_refusals(info)
            for info in module_db:
                if info.module_cls in MODULES and not dtype.is_complex:
                    counts.update(check_module(info, dtype))
    print(json.dumps(counts))
