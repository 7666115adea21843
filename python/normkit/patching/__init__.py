"""Fusing the norm-and-modulate sites of an existing model, without editing its code."""

from normkit.patching.graph_pass import compile_backend
from normkit.patching.model import patch, unpatch
from normkit.patching.report import PatchReport

__all__ = ["PatchReport", "compile_backend", "patch", "unpatch"]
