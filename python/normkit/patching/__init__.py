"""Fusing the norms of an existing model with what lies around them, without editing its code."""

from normkit.patching import stored  # noqa: F401
from normkit.patching.graph.backend import compile_backend
from normkit.patching.hub_kernels import kernel_mapping
from normkit.patching.model import patch, unpatch
from normkit.patching.report import PatchReport

__all__ = ["PatchReport", "compile_backend", "kernel_mapping", "patch", "unpatch"]
