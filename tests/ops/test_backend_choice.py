"""A backend that was asked for runs or raises."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import normkit
from normkit import aclnn, backend, cpu, native
from support import ada_inputs


@pytest.fixture
def launches(monkeypatch):
    """The backend of each kernel that runs."""
    seen = []
    monkeypatch.delenv("NORMKIT_BACKEND", raising=False)
    monkeypatch.setattr("normkit.cpu.run", lambda *_: seen.append("cpu"))
    monkeypatch.setattr(aclnn, "run_on_sim", lambda *_: seen.append("sim"))
    with native.paused():
        yield seen


def run(dtype=torch.float32):
    return normkit.ada_layer_norm(*(t.requires_grad_() for t in ada_inputs(2, 3, 8, dtype=dtype)))


def test_the_block_wins_over_the_environment_and_nests(launches, monkeypatch):
    run()
    monkeypatch.setenv("NORMKIT_BACKEND", "sim")
    run()
    with normkit.use_backend("cpu"):
        with normkit.use_backend("reference"):
            run()
        run()
    run()
    assert launches == ["cpu", "sim", "cpu", "sim"]


def test_the_choice_is_read_when_the_kernel_runs_on_any_thread(launches):
    out = run()
    with normkit.use_backend("sim"), ThreadPoolExecutor(1) as pool:
        pool.submit(out.sum().backward).result()
    assert launches == ["cpu", "sim"]


def test_blocks_may_overlap_on_two_threads_and_close_in_any_order(launches):
    first, second = normkit.use_backend("sim"), normkit.use_backend("cpu")
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for thread, action in [
            (one, first.__enter__),
            (other, second.__enter__),
            (one, run),
            (other, run),
            (one, lambda: first.__exit__(None, None, None)),
            (other, run),
            (other, lambda: second.__exit__(None, None, None)),
        ]:
            thread.submit(action).result()
    run()
    assert launches == ["sim", "cpu", "cpu", "cpu"]


def test_an_exception_restores_the_choice(launches):
    with pytest.raises(KeyError), normkit.use_backend("sim"):
        raise KeyError
    run()
    assert launches == ["cpu"]


def test_float64_takes_the_reference(launches):
    with normkit.use_backend("sim"):
        assert run(torch.float64).dtype == torch.float64
    assert launches == []


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="backend must be one of 'cpu', 'sim', 'reference', got 'gpu'"):
        normkit.use_backend("gpu").__enter__()
    monkeypatch.setenv("NORMKIT_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"NORMKIT_BACKEND must be one of .* got 'fast'"):
        run()


def test_missing_cpu_kernels_raise(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "PATH", tmp_path / "absent.so")
    cpu._load.cache_clear()
    with native.paused(), pytest.raises(RuntimeError, match=r"CPU kernels did not load .*absent\.so"):
        run()
    with pytest.raises(RuntimeError, match="cpu backend cannot run"):
        normkit.use_backend("cpu").__enter__()


def test_missing_npu_kernels_warn_once_or_raise(monkeypatch):
    monkeypatch.setattr(aclnn, "npu_status", lambda: "no op package")
    monkeypatch.setattr(backend, "_warned_of_fallback", False)
    monkeypatch.setenv("NORMKIT_STRICT", "0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backend.npu_kernels_usable() for _ in range(2)] == [False, False]
    assert ["no op package" in str(warning.message) for warning in caught] == [True]
    monkeypatch.setenv("NORMKIT_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"no op package.*NORMKIT_STRICT"):
        backend.npu_kernels_usable()
