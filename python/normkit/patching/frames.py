"""Shows Dynamo the frames of a block, and no others. Its graphs run with no code generator behind them.

A cut ends a graph. What is cut runs as stock Python, and the rest of the function is a frame of its own.
"""

import gc
import inspect
import logging
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from normkit._torch_internals import dynamo, eager
from normkit._torch_internals.graphs import ends_in_a_cut
from normkit._torch_internals.modules import descendants, is_cut
from normkit._torch_internals.tracing import traced_frame
from normkit.patching import blocks
from normkit.patching.graph.backend import FAULT, fuse_module
from normkit.patching.graph.lowering import Caution
from normkit.patching.graph.rewrite import modules_of
from normkit.patching.running import runnable

log = logging.getLogger("normkit.patching")

ENTRY = "patched_forward"
"""The name of the code through which each patched module is entered."""
_MOST_TRACES = 32
"""Of one function, for one module and one kind of call. Sizes, dtypes and flags come to about a dozen."""

_OUR_CODES: WeakValueDictionary[int, CodeType] = WeakValueDictionary()
_FIRST_SIZES: dict[object, list[torch.Size]] = {}


class Layout(NamedTuple):
    """What the graphs of a module depend on, and Dynamo's guards do not see."""

    cls: type
    parts: tuple[object, ...]
    """The forward of each module within it, or None where that cuts the graph."""
    training: bool
    skipped_kinds: frozenset[str]
    skipped_by_path: tuple[tuple[str, frozenset[str]], ...]
    """Takes the place of that, if single sites are skipped."""
    in_place: bool

    def skipped_in(self, path: str) -> frozenset[str]:
        return dict(self.skipped_by_path).get(path, self.skipped_kinds)


class Graph:
    """What one graph has to tell the report. Its paths lead from the module that was called."""

    def __init__(self, graph_module: GraphModule, call: "Call", caution: Caution) -> None:
        parts = {str(id(part)): (path, part) for path, part in call.owner.module.named_modules()}

        def innermost(modules: tuple[str, ...]) -> tuple[str, nn.Module]:
            return next((parts[key] for key in reversed(modules) if key in parts), ("", call.owner.module))

        callers = {
            innermost(modules_of(node)) for node in graph_module.graph.nodes if node.op.startswith("call")
        }
        self.named_norms = {path for path, part in callers if blocks.is_named_like_a_norm(part)}
        before = graph_module.code
        findings = fuse_module(
            graph_module, lambda node: call.layout.skipped_in(innermost(modules_of(node))[0]), caution
        )
        self.sites = [(innermost(finding.modules)[0], finding) for finding in findings]
        self.texts = before.strip(), graph_module.code.strip()
        self._run = runnable(graph_module, lambda modules: innermost(modules)[0], _name_of)

    @eager.hidden_from_dynamo
    def run(self, *inputs: Any) -> Any:
        if (call := _thread.call) is not None:
            call.graphs.append(self)
        if not eager.has_function_modes():
            return self._run(*inputs)
        # Dynamo has traced through them, so what they do is in the graph.
        with eager.without_function_modes():
            return self._run(*inputs)


class Call:
    """One traced call. Calls of one kind share their graphs, across layers and models."""

    def __init__(self, owner: Any, layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.owner, self.layout = owner, layout
        # A graph that ends at a cut has no guards on what made the cut, such as a cache being passed.
        kind = (layout, torch.is_grad_enabled(), *map(type, args), *map(type, kwargs.values()))
        self._callback = _callback_for(kind)
        self.graphs: list[Graph] = []
        self.obstacle: str | None = None
        self._untraced: dict[CodeType, object] = {}
        """Each with its key among the failures, if this call has put it there."""

    def exhausted(self) -> str | None:
        return self.owner.scope.failures.get(self._callback)  # type: ignore[no-any-return]

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, _thread.call, self._first = _thread.call, self, function.__code__
        module, earlier = self.owner.module, dynamo.set_frame_callback(self._callback)
        try:
            return function(module, *args, **kwargs)
        except BaseException:
            # The stock code fails too. So the fault is the input's, and the next call may well be traced.
            for failure in self._untraced.values():
                self.owner.scope.failures.pop(failure, None)
            raise
        finally:
            dynamo.set_frame_callback(earlier)
            _thread.call = outer
            for code in self._untraced:
                dynamo.reopen(code)

    def answer(self, offer: tuple[Any, ...], caller: CodeType) -> Any:
        frame, scope = offer[0], self.owner.scope
        code, is_first = frame.f_code, frame.f_code is self._first
        # Each frame that is offered costs the host 20 us, so these are not to be offered again.
        if not is_first and (dynamo.only_passes_on(frame) or code.co_name == ENTRY):
            return dynamo.untraced_frame(with_callees=False, for_good=True)
        if not is_first and not (id(caller) in _OUR_CODES and _is_model_code(frame)):
            return dynamo.untraced_frame(with_callees=True)
        _OUR_CODES[id(code)], site = code, (self._callback, id(code))
        if site not in scope.failures:
            scope.traces[site, id(self.owner)] += 1
            # From the next call on: a recomputation must find the graphs that its forward ran.
            if scope.traces[site, id(self.owner)] == _MOST_TRACES:
                scope.failures[self._callback] = (
                    f"Dynamo has had to trace {code.co_name} {_MOST_TRACES} times"
                )
            answer = _without_garbage(self._trace, offer, is_first)
            if not isinstance(answer, str):
                return answer
            scope.failures[site], self._untraced[code] = answer, site
        self._untraced.setdefault(code, None)
        if is_first or dynamo.is_resumed(code) or self.owner.module in _modules_in(frame):
            self.obstacle = self.obstacle or scope.failures[site]
        return dynamo.untraced_frame(with_callees=False)

    def _trace(self, offer: tuple[Any, ...], is_first: bool) -> Any:
        """The callback's answer, or why there is none."""
        frame, parts = offer[0], descendants(self.owner.module)
        kinds = {id(part): kind for part, kind in zip(parts, self.layout.parts, strict=False)}

        def cuts(module: nn.Module) -> bool:
            return kinds[id(module)] is None if id(module) in kinds else is_cut(module)

        def backend(graph_module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            is_whole = is_first and not ends_in_a_cut(graph_module)
            in_place = self.layout.in_place or (not is_whole and blocks.changes_in_place(self.owner.module))
            return Graph(graph_module, self, Caution.of(graph_module, inputs, in_place)).run

        backend.runs_normkit_pass = True  # type: ignore[attr-defined]

        sizes = [value.shape for value in frame.f_locals.values() if isinstance(value, Tensor)]
        has_changed = _FIRST_SIZES.setdefault((id(frame.f_code), self.layout.parts), sizes) != sizes
        # Sizes that have changed once will change again, and some code can only be traced for fixed ones.
        for any_size in (True, False) if has_changed else (False,):
            try:
                answer, code = traced_frame(backend, offer, cuts, any_size=any_size)
            except Exception as error:
                log.debug("%s is not traced", frame.f_code, exc_info=True)
                reason = _described(error)
            else:
                _OUR_CODES[id(code)] = code
                return answer
        return reason


class _Thread(threading.local):
    call: Call | None = None


_thread = _Thread()


@cache
def _callback_for(kind: tuple[Any, ...]) -> Callable[..., Any]:
    """Dynamo keeps the graphs of each callback apart."""
    dynamo.untraced_frame(with_callees=True)  # If that fails, it must be before the block has begun.

    def callback(*offer: Any) -> Any:
        assert _thread.call is not None
        return _thread.call.answer(offer, sys._getframe(1).f_code)

    callback.is_normkits = True  # type: ignore[attr-defined]
    return callback


def _described(error: Exception) -> str:
    if (ours := getattr(error, "inner_exception", None)) is not None:
        return f"{FAULT} with {ours!r}"
    first_line = str(error).strip().partition("\n")[0]
    return f"Dynamo cannot trace it ({first_line})"


def _name_of(path: str) -> str:
    return path if _thread.call is None else blocks.join(_thread.call.owner.name, path)


def _modules_in(frame: Any) -> list[nn.Module]:
    return [value for value in frame.f_locals.values() if isinstance(value, nn.Module)]


def _is_model_code(frame: Any) -> bool:
    """An attention processor or a helper is the model's own code. A cache's method is not."""
    code = frame.f_code
    if dynamo.is_resumed(code):
        return True
    is_special = code.co_name.startswith("__") and code.co_name != "__call__"
    if is_special or code.co_flags & inspect.CO_GENERATOR:
        return False
    if frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torch_npu", "normkit"):
        return False
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return isinstance(first, Tensor) or bool(_modules_in(frame))


def _without_garbage(trace: Callable[..., Any], *args: Any) -> Any:
    """Tracing leaves cycles that hold its callers' frames, and with them tensors as large as the logits.

    With no collection in between they all stay young. A full one would take most of a second.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return trace(*args)
    finally:
        gc.collect(1)
        if was_enabled:
            gc.enable()
