"""Runs the pass on the graph that Dynamo hands to a backend, whichever backend that is."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from normkit._torch_internals.dynamo import Backend, find_backend
from normkit.patching.graph.fusion import Finding, SkippedAt, fuse
from normkit.patching.graph.lowering import Caution
from normkit.patching.graph.rewrite import modules_of
from normkit.patching.graph.skipping import EVERY_KIND, skipped_now

FAULT = "normkit's graph pass has failed"
SkippedIn = Callable[[str], frozenset[str] | None]
"""For the ``id`` of a module, the kinds of site to skip in it. None if it is not patched."""


def compile_backend(backend: str | Backend = "inductor") -> Backend:
    """A backend for ``torch.compile`` that fuses norms, rotations and residuals before ``backend`` runs.

    A model that went through ``normkit.patch`` gets this with any backend. Use it for functions, and
    for models that have no norm.

    Args:
        backend: A backend's name, or a backend such as ``torchair.get_npu_backend()``.
    """
    return _FusingBackend(find_backend(backend), lambda _: skipped_now().kinds)


def fusing(backend: Backend, skipped_in: SkippedIn) -> Backend:
    return backend if getattr(backend, "runs_normkit_pass", False) else _FusingBackend(backend, skipped_in)


def fuse_module(graph_module: GraphModule, skipped_at: SkippedAt, caution: Caution) -> list[Finding]:
    findings = []
    for module in _with_checkpointed_regions(graph_module):
        stock = copy.deepcopy(module.graph)
        try:
            findings += fuse(module.graph, skipped_at, caution)
            module.recompile()
        except Exception as error:  # The model works without the pass, so it must not stop for it.
            module.graph = stock
            findings.append(Finding((), "norm", obstacle=f"{FAULT} with {error!r}"))
    return findings


def _with_checkpointed_regions(graph_module: GraphModule) -> list[GraphModule]:
    return [module for module in graph_module.modules() if isinstance(module, GraphModule)]


class _FusingBackend:
    runs_normkit_pass = True

    def __init__(self, backend: Backend, skipped_in: SkippedIn) -> None:
        self._backend, self._skipped_in = backend, skipped_in

    def __call__(self, graph_module: GraphModule, example_inputs: Any, **options: Any) -> Any:
        nodes = [node for module in _with_checkpointed_regions(graph_module) for node in module.graph.nodes]
        caution = Caution.of(graph_module, example_inputs, in_place=False)
        for finding in fuse_module(graph_module, self._only_what_is_patched(nodes), caution):
            if (finding.obstacle or "").startswith(FAULT):
                warnings.warn(f"{finding.obstacle}, and left a graph unfused", RuntimeWarning, stacklevel=2)
        return self._backend(graph_module, example_inputs, **options)

    def __getattr__(self, name: str) -> Any:
        # Dynamo looks for optional attributes of a backend, such as its name and reset().
        return getattr(vars(self).get("_backend"), name)

    def _only_what_is_patched(self, nodes: list[Node]) -> SkippedAt:
        """One graph may also hold a model that is not patched, such as a teacher.

        The code that calls a patched module counts as patched: that is where a model's head is written.
        """
        found: dict[tuple[str, ...], frozenset[str]] = {(): skipped_now().kinds}
        for stack in set(map(modules_of, nodes)):
            for depth, module in enumerate(stack):
                if (kinds := self._skipped_in(module)) is not None:
                    callers = (stack[:end] for end in range(depth + 2))
                    found |= {caller: kinds | found.get(caller, kinds) for caller in callers}
        return lambda node: found.get(modules_of(node), EVERY_KIND)
