"""How the CPU kernels use threads and memory."""

import ctypes
import mmap
import re
from pathlib import Path

import pytest
import torch

import normkit
from normkit.benchmark.memory import peak_bytes
from normkit.cpu import library
from support import ada_inputs, assert_ada_is_right, forward_backward, randn, run_python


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


@pytest.mark.parametrize("per_token", [False, True])
def test_rows_with_a_contiguous_last_axis_are_not_copied(per_token):
    x = randn(2, 90, 512)[:, 20:84]
    scale, shift, _ = randn(2, 64 if per_token else 1, 3 * 512).chunk(3, -1)
    dy = randn(64, 2, 512).transpose(0, 1)
    results_bytes = 2 * x.nbytes + 2 * scale.nbytes + 2 * 128 * 4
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


@pytest.mark.parametrize("name", library.instruction_sets())
def test_nothing_past_a_tensor_is_touched(name, dtype):
    def assert_stays_inside(operator, *args):
        expected = operator.overload(*args)
        outputs = tuple(at_the_end_of_memory(torch.zeros_like(output)) for output in expected)
        operator.cpu(outputs, *(at_the_end_of_memory(a) if isinstance(a, torch.Tensor) else a for a in args))
        assert all(map(torch.equal, outputs, expected))
        return expected

    x, scale, shift, weight, bias = ada_inputs(2, 3, 67, dtype=dtype)
    with library.use_instruction_set(name):
        dy, mean, rstd = assert_stays_inside(
            normkit.ops.ADA_LAYER_NORM, x, scale, shift, weight, bias, 1e-5, "layer", 1.0, None
        )
        assert_stays_inside(
            normkit.ops.ADA_LAYER_NORM_GRAD, dy, x, rstd, mean, scale, weight, bias, 1.0, [True] * 5
        )


def test_a_freed_operand_is_not_taken_for_an_absent_one():
    x, scale, shift, weight, _ = ada_inputs(2, 3, 8)
    weight.untyped_storage().resize_(0)  # As FSDP leaves a parameter between its uses.
    with pytest.raises(ValueError, match=r"storage of a tensor of shape \[8\] has been freed"):
        normkit.ada_layer_norm(x, scale, shift, weight)


def test_running_out_of_memory_is_an_exception():
    one = torch.ones(1, 1)
    with pytest.raises(MemoryError, match="no memory for their buffers"):
        library.launch("NkCpuRowNorm", (1, 2**58), 0, 0.0, 1.0, (one, *[None] * 4), (one, *[None] * 3))


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="Linux has no huge pages"
)
@pytest.mark.parametrize(("setting", "advised"), [("", True), ("0", False)])
def test_large_outputs_ask_for_huge_pages(monkeypatch, setting, advised):
    monkeypatch.setenv("NORMKIT_HUGE_PAGES", setting)
    fresh = torch.frombuffer(mmap.mmap(-1, 32 << 20, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    library.advise_huge_pages(fresh)
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    flags = next(flags for low, high, flags in mappings if int(low, 16) <= fresh.data_ptr() < int(high, 16))
    assert ("hg" in flags.split()) == advised


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match=r"must be one of .*baseline here, got 'mmx'"):
        library.use_instruction_set("mmx").__enter__()
