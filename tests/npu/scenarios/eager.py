"""Eager torch_npu on two virtual devices. test_scenarios.py runs these with each launcher and queue level."""

import ctypes
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import dit
import pytest
import torch
import torch_npu

import normkit
from both_paths import assert_core_limits_are_kept
from normkit import aclnn, native
from normkit.aclnn.errors import TILING_REFUSED
from normkit.aclnn.npu import npu_package
from normkit.tools.cases import CASES
from support import forward_backward

ACL = ctypes.CDLL("libascendcl.so")
STEPS = 3
SGD = partial(torch.optim.SGD, lr=0.5)
ADAMW = partial(torch.optim.AdamW, lr=1e-2, eps=1e-4)
ROW = torch.tensor([[[1.0, 2, 3, 4]]])
NORMALISED = torch.tensor([[[-1.3416, -0.4472, 0.4472, 1.3416]]])


@contextmanager
def kernels_run(**expected):
    """The simulated chip must run just these Ascend C kernels, each so many times."""
    torch.npu.synchronize()
    with normkit.simulate() as run:
        yield
        torch.npu.synchronize()
    assert Counter(launch.op for launch in run.launches if launch.op != "Contiguous") == expected


def training_kernels(steps):
    return kernels_run(NkRowNorm=2 * steps, NkRowNormGrad=2 * steps)


def task_count(stream):
    return ACL.ascsim_acl_task_count(ctypes.c_void_p(stream.npu_stream))


def assert_trained_like_cpu(losses, block, optimizer):
    expected_losses, expected = dit.train("cpu", STEPS, optimizer)
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    for trained, on_cpu in zip(block.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(trained.cpu(), on_cpu, rtol=1e-4, atol=1e-5)


def assert_normalises(device):
    out = normkit.ada_layer_norm(ROW.to(device), torch.zeros(1, 4, device=device))
    assert out.device == torch.device(device)
    torch.testing.assert_close(out.cpu(), NORMALISED, atol=1e-4, rtol=0)


def check_importing_normkit_starts_no_device():
    assert aclnn.npu_status() is None
    assert not torch.npu.is_initialized()


def check_the_expected_launcher_serves():
    assert_normalises("npu:0")
    assert (native.status("npu") is None) == (os.environ["EXPECTED_LAUNCHER"] == "native")


def check_the_launch_is_left_to_the_task_queue_where_there_is_one():
    assert_normalises("npu:0")
    ACL.ascsim_acl_last_submitter.restype = ctypes.c_ulong
    launching_thread = ACL.ascsim_acl_last_submitter(ctypes.c_void_p(torch.npu.current_stream().npu_stream))
    queued = os.environ["EXPECTED_LAUNCHER"] == "native" and os.environ["TASK_QUEUE_ENABLE"] == "1"
    assert (launching_thread != threading.get_ident()) == queued


def check_a_block_trains_with_the_losses_of_the_cpu():
    with training_kernels(STEPS):
        losses, block = dit.train("npu:0", STEPS, ADAMW)
    assert_trained_like_cpu(losses, block, ADAMW)


def check_each_launch_keeps_the_core_limit_of_its_own_stream():
    assert_core_limits_are_kept()


def check_a_block_trains_on_a_side_stream():
    main, side = torch.npu.current_stream(), torch.npu.Stream()
    before = task_count(main), task_count(side)
    with training_kernels(STEPS), torch.npu.stream(side):
        losses, block = dit.train("npu:0", STEPS, SGD)
    assert (task_count(main), task_count(side)) == (before[0], before[1] + 4 * STEPS)
    assert_trained_like_cpu(losses, block, SGD)


def check_a_block_trains_by_replaying_a_captured_graph():
    block, batch = dit.make_block("npu:0"), dit.make_batch(99, "npu:0")
    graph = torch.npu.NPUGraph()
    with kernels_run(), torch.npu.graph(graph):
        loss = dit.train_step(block, SGD(block.parameters()), *batch)
    losses = []
    with training_kernels(STEPS):
        for step in range(STEPS):
            for captured, fresh in zip(batch, dit.make_batch(step, "cpu"), strict=True):
                captured.copy_(fresh)
            graph.replay()
            losses.append(loss.item())
    assert_trained_like_cpu(losses, block, SGD)


def check_every_operator_gives_the_bits_of_the_simulator():
    for case in CASES:
        shape = min(case.verify_shapes, key=lambda shape: torch.Size(shape).numel())
        with normkit.use_backend("sim"):
            expected = case.run(case.arguments(shape, torch.bfloat16))
        arguments = case.arguments(shape, torch.bfloat16, "npu")
        with kernels_run(**{case.operator.op_type: 1}):
            outputs = case.run(arguments)
        torch.testing.assert_close(
            [out.cpu() for out in outputs], list(expected), rtol=0, atol=0, msg=case.name
        )
        assert [out.stride() for out in outputs] == [out.stride() for out in expected], case.name


def check_softmax_trains_in_float32_under_autocast():
    functions = {
        "Softmax": (normkit.softmax, torch.softmax),
        "LogSoftmax": (normkit.log_softmax, torch.log_softmax),
    }
    for name, (ours, theirs) in functions.items():
        for dtype in (torch.float16, torch.bfloat16):
            x, dy = torch.randn(5, 19, 3).to(dtype).requires_grad_(), torch.randn(5, 19, 3)
            on_npu = x.detach().npu().requires_grad_()
            with kernels_run(**{f"Nk{name}V2": 1, f"Nk{name}Grad": 1}), torch.autocast("npu", dtype):
                y = ours(on_npu, 1)
                y.backward(dy.npu())
            expected = theirs(x.float(), 1)
            expected.backward(dy)
            torch.testing.assert_close([y.cpu(), on_npu.grad.cpu()], [expected, x.grad])


def check_views_are_read_at_their_offsets():
    x, scale = torch.randn(9, 2, 40), torch.randn(2, 1).expand(2, 16)
    view = lambda tensor: tensor[1:, :, 3:35:2].transpose(0, 1)  # noqa: E731
    out = normkit.ada_layer_norm(view(x.npu()), scale[:, :1].npu().expand(2, 16))
    torch.testing.assert_close(out.cpu(), dit.plain_norm(view(x), scale, torch.zeros(2, 16)))


def check_the_device_is_the_tensors_and_not_the_current_one():
    torch.empty(1, device="npu:1")  # torch_npu makes a device's streams at its first use.
    before = [task_count(torch.npu.current_stream(index)) for index in (0, 1)]
    assert_normalises("npu:1")
    assert torch.npu.current_device() == 0
    assert [task_count(torch.npu.current_stream(index)) for index in (0, 1)] == [before[0], before[1] + 1]


def check_a_new_thread_can_launch():
    x, scale, results = ROW.npu(), torch.zeros(1, 4).npu(), []
    thread = threading.Thread(target=lambda: results.append(normkit.ada_layer_norm(x, scale)))
    thread.start()
    thread.join()
    torch.testing.assert_close(results[0].cpu(), NORMALISED, atol=1e-4, rtol=0)


def check_a_new_thread_has_its_device_before_tiling():
    # CANN takes the number of cores from the thread's device. Allocating an output would set it too.
    x, scale, devices = ROW.npu(), torch.zeros(1, 4).npu(), []
    inputs, attrs = [x, scale, None, None, None], [1e-5, "layer", 1.0, None]
    outputs = [torch.empty_like(x), x.new_empty(1, 1, 1), x.new_empty(1, 1, 1)]

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def phase_one():
        device = ctypes.c_int32(-1)
        ACL.aclrtGetDevice(ctypes.byref(device))
        devices.append(device.value)
        return TILING_REFUSED

    phase_one.__name__ = "phase one"
    with (
        mock.patch.object(npu_package(), "entry_points", return_value=(phase_one, phase_one)),
        ThreadPoolExecutor(1) as thread,
        pytest.raises(ValueError, match=str(TILING_REFUSED)),
    ):
        thread.submit(aclnn.run_on_npu, "NkAdaLayerNorm", inputs, attrs, outputs).result()
    assert devices == [0]


def check_cpu_tensors_stay_on_the_cpu():
    assert_normalises("cpu")


@contextmanager
def private_formats_allowed():
    torch.npu.config.allow_internal_format = True
    try:
        yield
    finally:
        torch.npu.config.allow_internal_format = False


@private_formats_allowed()
def check_a_private_format_is_converted_and_not_inherited():
    # FRACTAL_NZ keeps a [16, 32] matrix as two [16, 16] blocks. Converting is a built-in operator of
    # CANN's, so the test does it in CANN's place.
    x, dy = torch.randn(2, 16, 32).half()
    blocked = torch_npu.empty_with_format(x.shape, dtype=x.dtype, device="npu", acl_format=29)
    assert torch_npu.get_npu_format(blocked) == 29
    blocks = x.view(16, 2, 16).transpose(0, 1).contiguous()
    ctypes.memmove(blocked.data_ptr(), blocks.data_ptr(), blocks.nbytes)
    scale = torch.zeros(32, dtype=x.dtype, device="npu")

    normalised = torch.nn.functional.layer_norm(x, (32,))
    for function, expected in (
        (lambda t: normkit.ada_layer_norm(t, scale), normalised),
        (lambda t: normkit.layer_norm(t, 32), normalised),
        (normkit.softmax, x.softmax(-1)),
    ):
        with mock.patch.object(torch_npu, "npu_format_cast", return_value=x.npu()) as convert:
            results = forward_backward(function, [blocked], dy.npu())
        assert {(t.data_ptr(), to) for (t, to), _ in convert.call_args_list} == {(blocked.data_ptr(), 2)}
        for result, plain in zip(results, forward_backward(function, [x.npu()], dy.npu()), strict=True):
            assert torch.equal(result.cpu(), plain.cpu())
        torch.testing.assert_close(results[0].cpu(), expected)


def check_a_tiling_refusal_is_raised_at_once_and_nothing_is_lost():
    x, scale = torch.ones(2, 3, 8, device="npu"), torch.ones(2, 7, device="npu")
    outputs = [torch.empty_like(x), *(x.new_empty(2, 3, 1) for _ in range(2))]
    with kernels_run(), pytest.raises(ValueError, match=r"561002.*NkAdaLayerNorm: scale.*\[2, 7\]"):
        aclnn.run_on_npu("NkAdaLayerNorm", [x, scale, None, None, None], [1e-5, "layer", 1.0, None], outputs)
    with pytest.raises(ValueError, match="on one NPU"):
        aclnn.run_on_npu(
            "NkAdaLayerNorm", [x, scale.cpu(), None, None, None], [1e-5, "layer", 1.0, None], outputs
        )
    assert_normalises("npu:0")
