"""How the CPU kernels use threads and memory."""

import ctypes
import itertools
import math
import mmap
import random
import re
from pathlib import Path

import pytest
import torch

import normkit
from normkit import cpu
from normkit.ops.gated_norm import GATED_NORM, GATED_NORM_GRAD
from normkit.ops.norm_rope import NORM_ROPE, NORM_ROPE_GRAD
from normkit.ops.row_norm import ROW_NORM, ROW_NORM_GRAD
from normkit.ops.softmax import SOFTMAX_GRAD, SOFTMAX_V2
from normkit.tools.benchmark.memory import peak_bytes
from support import (
    ada_inputs,
    assert_ada_is_right,
    assert_residual_is_right,
    forward_backward,
    randn,
    run_python,
    same_bits,
    use_instruction_set,
)


@pytest.fixture(autouse=True)
def _cpu_backend():
    threads = torch.get_num_threads()
    with normkit.use_backend("cpu"):
        yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("shape", [(1, 257, 1000), (2, 130, 1000), (20, 13, 1000), (2, 2, 70001)], ids=str)
def test_threads_may_split_groups_anywhere(threads, shape):
    tensors, dy = ada_inputs(*shape), randn(*shape)
    torch.set_num_threads(threads)
    results = forward_backward(normkit.ada_layer_norm, tensors, dy)
    torch.set_num_threads(1)
    for result, checked in zip(results, assert_ada_is_right(*tensors, dy=dy), strict=True):
        torch.testing.assert_close(result, checked, rtol=0, atol=1e-5 * checked.abs().max().item())


@pytest.mark.parametrize("threads", [2, 5])
def test_each_operand_may_be_shared_along_its_own_axes(threads):
    torch.set_num_threads(threads)
    x, y = randn(2, 3, 7, 9, 1000)
    shapes = [(*leading, 1000) for leading in itertools.product([1, 3], [1, 7], [1, 9])]
    choose = random.Random(threads).choice
    for _ in range(12):
        gate = randn(*choose(shapes)[:-1], choose([1, 1000]))
        assert_residual_is_right(x, y, gate, randn(*choose(shapes)), randn(*choose(shapes)), *randn(2, 1000))


def test_shares_the_threads_of_pytorch_and_survives_fork():
    printed = run_python(
        """
import os, signal, numpy, torch, normkit
count = lambda: len(os.listdir("/proc/self/task"))
x, scale = torch.from_numpy(numpy.random.rand(4, 64, 1024).astype("float32")), torch.zeros(4, 1024)
torch.set_num_threads(1)
before = count()
expected = normkit.ada_layer_norm(x, scale).numpy().tobytes()
print("serial", count() - before)
torch.set_num_threads(3)
before = count()
normkit.ada_layer_norm(x, scale)
print("team", count() - before)
x + x
print("with PyTorch", count() - before)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(normkit.ada_layer_norm(x, scale).numpy().tobytes() != expected)
print("child", os.wait()[1])
"""
    )
    assert printed.splitlines() == ["serial 0", "team 2", "with PyTorch 2", "child 0"]


def test_a_forked_child_can_be_interrupted():
    printed = run_python(
        """
import os, signal, numpy, torch, normkit
torch.set_num_threads(2)
rows = numpy.ones((8192, 1024), "float32")
torch.ones(1 << 20).sum()
if os.fork() == 0:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    normkit.layer_norm(torch.from_numpy(rows), 1024)
    for delay in (0.002, 0.005, 0.011):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                normkit.layer_norm(torch.from_numpy(rows), 1024)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
    os._exit(int(normkit.layer_norm(torch.from_numpy(rows), 1024).numpy().any()))
print("child", os.wait()[1])
"""
    )
    assert printed.splitlines() == ["interrupted"] * 3 + ["child 0"]


@pytest.mark.parametrize("per_token", [False, True])
def test_rows_with_a_contiguous_last_axis_are_not_copied(per_token):
    x = randn(2, 90, 512)[:, 20:84]
    scale, shift, _ = randn(2, 64 if per_token else 1, 3 * 512).chunk(3, -1)
    dy = randn(64, 2, 512).transpose(0, 1)
    gradients = 1 if per_token else 2  # A per-token shift gets dy itself.
    results_bytes = 2 * x.nbytes + gradients * scale.nbytes + 2 * 128 * 4
    assert (
        peak_bytes(lambda: forward_backward(normkit.ada_layer_norm, (x, scale, shift), dy), "cpu")
        == results_bytes
    )


def at_the_end_of_memory(tensor):
    """A copy that is followed by a page that may not be touched."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    copy = torch.frombuffer(
        pages, dtype=tensor.dtype, count=tensor.numel(), offset=mmap.PAGESIZE - tensor.nbytes
    )
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(copy.data_ptr() + tensor.nbytes), mmap.PAGESIZE, 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


def run_into(outputs, operator, *args):
    """The operator's kernel alone, on outputs of the test's choosing."""
    args = operator.arguments(*args)
    cpu.run(operator.op_type, args[: operator.input_count], args[operator.input_count :], outputs)


@pytest.mark.parametrize("name", cpu.instruction_sets())
def test_nothing_past_a_tensor_is_touched(name, dtype):
    def assert_stays_inside(operator, *args):
        expected = operator.dispatch(*args)
        outputs = tuple(at_the_end_of_memory(torch.zeros_like(t)) if t.numel() else t for t in expected)
        run_into(outputs, operator, *(at_the_end_of_memory(a) if torch.is_tensor(a) else a for a in args))
        assert all(map(torch.equal, outputs, expected))
        return expected

    x, _, _, weight, bias = ada_inputs(2, 3, 67, dtype=dtype)
    y, (gate, scale, shift) = randn(2, 3, 67, dtype=dtype), randn(3, 2, 1, 67, dtype=dtype)
    with use_instruction_set(name):
        out, total, mean, rstd = assert_stays_inside(ROW_NORM, x, y, gate, scale, shift, weight, bias)
        tensors = (out, x, total, rstd, mean, y, gate, scale, weight, bias)
        assert_stays_inside(ROW_NORM_GRAD, *tensors, 1.0, [1], dtype, dtype)
        out, rstd_of_gated = assert_stays_inside(GATED_NORM, x, y, weight)
        assert_stays_inside(GATED_NORM_GRAD, out, x, y, rstd_of_gated, weight)
        for operands in ((x, y), (torch.cat([x, y], -1), None)):
            assert_stays_inside(GATED_NORM, *operands, None, 0.0, "none")
            assert_stays_inside(GATED_NORM_GRAD, out, *operands)
        for axis in range(3):
            (softmax,) = assert_stays_inside(SOFTMAX_V2, x, [axis])
            assert_stays_inside(SOFTMAX_GRAD, softmax, y, [axis])
        for interleaved, entries in itertools.product([True, False], [33, 66]):
            tables, options = randn(2, 2, 1, entries, dtype=dtype), (interleaved, 66)
            out, mean, rstd = assert_stays_inside(NORM_ROPE, x, *tables, weight, bias, 0.0, "layer", *options)
            assert_stays_inside(NORM_ROPE_GRAD, out, *tables, x, rstd, mean, weight, *options)


@pytest.mark.parametrize("name", cpu.instruction_sets()[:-1])
@pytest.mark.parametrize("head", [64, 96, 72])
def test_outputs_beyond_the_cache_have_the_same_bits(name, head):
    """They are streamed to memory where their rows allow it. Slices of the tokens are too small for that."""

    def step(x, y, gate, scale, cos, sin):
        rows = normkit.residual_norm(x, y, gate, scale)
        return (
            *rows,
            normkit.norm_rope(x.unflatten(-1, (-1, head)), cos, sin, interleaved=False).flatten(-2),
        )

    def results(x, y, scale, cos, sin):
        leaves = [t.detach().requires_grad_() for t in (x, y, scale)]
        outputs = step(*leaves[:2], gate, leaves[2], cos, sin)
        return [*outputs, *torch.autograd.grad(outputs, leaves, (y, x, x))]

    gate, tables = randn(1152), randn(2, 8, 1, head)
    small = randn(3, 1, 8, 1152, dtype=torch.bfloat16)
    with use_instruction_set(name):
        large = results(*(t.expand(1000, -1, -1).contiguous() for t in small), *tables)
        for many, one in zip(large, results(*small, *tables), strict=True):
            assert torch.equal(many, one.expand_as(many))


@pytest.mark.parametrize("as_operator", [False, True], ids=["function", "operator"])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("line", [(10,), (1024,), (5001,), (7, 3), (300, 3), (21, 100), (130, 1100)], ids=str)
def test_softmax_has_the_same_bits_in_any_batch(dtype, name, as_operator, line):
    def function(x):
        return (
            getattr(torch.ops.normkit, f"{name}_v2")(x, [1]) if as_operator else getattr(normkit, name)(x, 1)
        )

    torch.set_num_threads(3)
    x, dy = randn(2, max(100_000 // math.prod(line), 3), *line, dtype=dtype, std=3)
    whole = forward_backward(function, [x], dy)
    for part in (slice(1), slice(2, 9)):
        alone = forward_backward(function, [x[part]], dy[part])
        assert same_bits([t[part] for t in whole], alone)


def test_running_out_of_memory_is_an_exception():
    one = torch.ones(1, 1)
    with pytest.raises(MemoryError, match="no memory for the buffers of NkRowNorm"):
        run_into((one, None, None, one), ROW_NORM, one.expand(1, 2**58))


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="Linux has no huge pages"
)
@pytest.mark.parametrize(("setting", "advised"), [("", True), ("0", False)])
def test_large_outputs_ask_for_huge_pages(monkeypatch, setting, advised):
    monkeypatch.setenv("NORMKIT_HUGE_PAGES", setting)
    fresh = torch.frombuffer(mmap.mmap(-1, 32 << 20, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    x = torch.ones(1, 1024).expand(8192, -1)
    run_into((fresh.view(torch.float32).view(x.shape), None, None, torch.empty(8192, 1)), ROW_NORM, x)
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    flags = next(flags for low, high, flags in mappings if int(low, 16) <= fresh.data_ptr() < int(high, 16))
    assert ("hg" in flags.split()) == advised


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match=r"must be one of .*baseline here, got 'mmx'"):
        use_instruction_set("mmx").__enter__()
