"""Chooses what runs an operator.

Every launcher is a function of the operator's type, inputs, attributes and outputs, which fills the outputs:
`cpu.run`, `aclnn.run_on_sim` and `aclnn.run_on_npu`. native/ has the first and the last again in C++.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from normkit import aclnn, cpu
from normkit.choices import Choices

BACKENDS = ("cpu", "sim", "reference")

CHOSEN_BACKEND: Choices[str] = Choices()

_warned_of_fallback = False
_disabled = os.environ.get("NORMKIT_DISABLE") == "1"


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}")
    return name


def current_backend() -> str:
    """The backend that CPU tensors use now."""
    return CHOSEN_BACKEND.current() or _known(os.environ.get("NORMKIT_BACKEND") or "cpu", "NORMKIT_BACKEND")


def is_disabled() -> bool:
    """Whether every call is to be plain PyTorch. Dynamo, which cannot guard on it, gets the last answer."""
    global _disabled
    if not torch.compiler.is_dynamo_compiling():
        _disabled = os.environ.get("NORMKIT_DISABLE") == "1"
    return _disabled


def backend_for(device: torch.device) -> str:
    """One of BACKENDS, or "npu"."""
    if is_disabled():
        return "reference"
    if device.type == "cpu":
        return current_backend()
    return "npu" if device.type == "npu" and npu_kernels_usable() else "reference"


def launcher_of(backend: str) -> Callable[..., None]:
    return {"cpu": cpu.run, "sim": aclnn.run_on_sim, "npu": aclnn.run_on_npu}[backend]


def backend_status(name: str) -> str | None:
    """None if the backend (one of BACKENDS, or "npu") can run here, else the reason."""
    if name == "npu":
        return aclnn.npu_status()
    if name == "sim":
        return aclnn.sim_status()
    return cpu.status() if name == "cpu" else None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run normkit's operators on CPU tensors with "cpu" (the default), "sim" or "reference".

    The choice is process-wide and is read each time an operator runs, so keep ``backward()`` inside
    the block. A thread with a block of its own follows that. Any block wins over ``NORMKIT_BACKEND``.
    """
    if reason := backend_status(_known(name, "backend")):
        raise RuntimeError(f"normkit's {name} backend cannot run: {reason}")
    with CHOSEN_BACKEND.choose(name):
        yield


def npu_kernels_usable() -> bool:
    """Whether NPU tensors get the kernels. If not, say why: once, or as an error under NORMKIT_STRICT."""
    global _warned_of_fallback
    reason = aclnn.npu_status()
    if reason is None:
        return True
    message = f"normkit's NPU kernels cannot run: {reason}"
    if os.environ.get("NORMKIT_STRICT", "0") not in ("", "0"):
        raise RuntimeError(f"{message} (NORMKIT_STRICT forbids falling back to plain PyTorch)")
    if not _warned_of_fallback:
        _warned_of_fallback = True
        warnings.warn(
            f"{message}. Using plain PyTorch operators instead; NORMKIT_STRICT=1 makes this an error.",
            RuntimeWarning,
            stacklevel=2,
        )
    return False
