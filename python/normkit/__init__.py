"""Fused normalisation operators for Ascend NPUs, used from PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from normkit import _startup, nn, sharding  # noqa: F401 (_startup comes first, before anything imports torch)
from normkit.backend import use_backend
from normkit.functional.ada_layer_norm import ada_layer_norm
from normkit.functional.gates import gated_activation, gated_rms_norm
from normkit.functional.layer_norm import layer_norm
from normkit.functional.loss import cross_entropy, linear_log_probs, token_log_probs
from normkit.functional.norm_rope import norm_rope
from normkit.functional.residual import gated_residual, residual_norm
from normkit.functional.rms_norm import rms_norm
from normkit.functional.softmax import log_softmax, softmax

if TYPE_CHECKING:
    from normkit.patching import compile_backend, kernel_mapping, patch, unpatch
    from normkit.tools.compare import compare
    from normkit.tools.simulation import simulate

__version__ = "0.3.0"

__all__ = [
    "ada_layer_norm",
    "compare",
    "compile_backend",
    "cross_entropy",
    "gated_activation",
    "gated_residual",
    "gated_rms_norm",
    "kernel_mapping",
    "layer_norm",
    "linear_log_probs",
    "log_softmax",
    "nn",
    "norm_rope",
    "patch",
    "residual_norm",
    "rms_norm",
    "sharding",
    "simulate",
    "softmax",
    "token_log_probs",
    "unpatch",
    "use_backend",
]

# A program that only calls the functions imports none of these.
_IMPORTED_ON_USE = {
    **dict.fromkeys(("compile_backend", "kernel_mapping", "patch", "unpatch"), "patching"),
    "compare": "tools.compare",
    "simulate": "tools.simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'normkit' has no attribute {name!r}")
    return getattr(import_module(f"normkit.{_IMPORTED_ON_USE[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_IMPORTED_ON_USE]
