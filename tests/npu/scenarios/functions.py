"""The public functions on NPU tensors, under the real torch_npu."""

import pytest
import torch
import torch_npu  # noqa: F401

import normkit
from loss_formula import head_inputs, over_head
from normkit.tools.benchmark.measured import output_grads
from normkit.tools.cases import CASES
from support import assert_errors_pass, forward_backward, randn

STEPS = [case for case in CASES if case.step]


def small_arguments(case):
    return case.arguments(case.verify_shapes[0], torch.bfloat16, "npu")


def check_each_step_is_right():
    for case in STEPS:
        args = small_arguments(case)
        assert_errors_pass(case.step_errors(case.step, args, output_grads(case.step, args)), case.name)


def check_torch_npus_operators_compute_the_same_steps():
    with_peer = [case for case in STEPS if case.step.npu_peer]
    assert {case.operator.name for case in with_peer} == {"row_norm", "norm_rope", "gated_norm"}
    for case in with_peer:
        args = small_arguments(case)
        ours, theirs = (function(*args).cpu() for function in (case.step.fused, case.step.npu_peer))
        torch.testing.assert_close(theirs, ours, rtol=0.03, atol=0.05, msg=case.name)


def check_autocast_gives_pytorchs_dtypes():
    x, weight = randn(3, 8, dtype=torch.bfloat16).npu(), randn(8).npu()
    for name in ("layer_norm", "rms_norm"):
        with torch.autocast("npu", torch.bfloat16):
            ours, theirs = (
                getattr(module, name)(x, (8,), weight) for module in (normkit, torch.nn.functional)
            )
        # Before 2.7, PyTorch rounds the RMS norm to x's dtype before it applies the weight.
        limits = {"rtol": 2**-7, "atol": 0} if name == "rms_norm" and torch.__version__ < "2.7" else {}
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), **limits)
    with torch.autocast("npu", torch.bfloat16):
        _, grad = forward_backward(lambda x: normkit.layer_norm(x, 8), [x], torch.ones(3, 8).npu())
    assert grad.dtype == x.dtype


def check_the_loss_behind_a_head_follows_autocast():
    head, targets = head_inputs((2, 260), 16, 50)

    def step(device):
        function = over_head(normkit.linear_log_probs, targets.to(device), with_entropy=True)
        function = torch.autocast(device, torch.bfloat16)(function)
        grads = tuple(torch.ones(2, *targets.shape).to(device))
        return [t.cpu() for t in forward_backward(function, [t.to(device) for t in head], grads)]

    with normkit.use_backend("sim"):
        expected = step("cpu")
    torch.testing.assert_close(step("npu"), expected)


def check_a_target_out_of_range_gives_nan():
    losses = normkit.cross_entropy(randn(3, 8).npu(), torch.tensor([8, 7, -1]).npu(), reduction="none")
    assert losses.cpu().isnan().tolist() == [True, False, True]


def check_a_freed_storage_is_refused():
    weight = torch.ones(2048).npu()[1024:1088]
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage has been freed or shrunk"):
        normkit.rms_norm(torch.ones(2, 64).npu(), 64, weight)
