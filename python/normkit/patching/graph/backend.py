"""Runs the pass on the graph that Dynamo hands to a backend, whichever backend that is."""

from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import GraphModule

from normkit import _torch_internals
from normkit._torch_internals import Backend
from normkit.patching.graph.fusion import Finding, fuse

# A graph can come here twice: once for its patched norms, and once for its backend.
_FINDINGS: WeakKeyDictionary[GraphModule, list[Finding]] = WeakKeyDictionary()


def compile_backend(backend: str | Backend = "inductor") -> Backend:
    """A backend for ``torch.compile`` that fuses norms, rotations and residuals before ``backend`` runs.

    A model that went through ``normkit.patch`` gets this with any backend. Use it for functions, and
    for models that have no norm modules.

    Args:
        backend: A backend's name, or a backend such as ``torchair.get_npu_backend()``.
    """
    return _fusing(_torch_internals.find_backend(backend))


@_torch_internals.run_while_tracing
def fuse_current_graph() -> None:
    """Called from code that Dynamo is tracing: the graph being traced will go through the pass."""
    _torch_internals.wrap_backend_of_current_graph(_fusing)


def fuse_module(graph_module: GraphModule) -> list[Finding]:
    if graph_module not in _FINDINGS:
        findings = []
        # A checkpointed region is a graph of its own, held as a submodule.
        for module in graph_module.modules():
            if isinstance(module, GraphModule):
                findings += fuse(module.graph)
                module.recompile()
        _FINDINGS[graph_module] = findings
    return _FINDINGS[graph_module]


class _FusingBackend:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __call__(self, graph_module: GraphModule, example_inputs: Any, **options: Any) -> Any:
        fuse_module(graph_module)
        return self._backend(graph_module, example_inputs, **options)

    def __getattr__(self, name: str) -> Any:
        # Dynamo looks for optional attributes of a backend, such as its name and reset().
        return getattr(vars(self).get("_backend"), name)


def _fusing(backend: Backend) -> Backend:
    return backend if isinstance(backend, _FusingBackend) else _FusingBackend(backend)
