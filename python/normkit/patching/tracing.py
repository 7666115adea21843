"""``trace=True``: a block runs through Dynamo and the graph pass, with no code generator behind them."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Proxy
from torch.utils.checkpoint import checkpoint

from normkit import _torch_internals as internals
from normkit.patching import norms
from normkit.patching.forward import PatchedForward, is_wrapped
from normkit.patching.graph.backend import fuse_module
from normkit.patching.graph.fusion import Finding
from normkit.patching.operands import is_ordinary
from normkit.patching.shortcuts import take_shortcuts

_STOCK, _UNTRACED, _WHOLE, _PIECES, _KNOWN_GRAPHS = "stock", "untraced", "whole", "pieces", "known graphs"
_numbers = itertools.count()

Sites = list[tuple[str, Finding]]
"""Each finding, with the path from the block to its module."""


class _Call(threading.local):
    """What the graphs that are running need to know of the block, and tell it."""

    block: nn.Module | None = None
    modes: list[Any] | None = None
    graphs: list[Sites]


_call = _Call()


def _forward(function: Callable[..., Any], block: nn.Module, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return function(block, *args, **kwargs)
    # Dynamo is switched off, or has no graph for this call.
    return _under_callers_modes(function, (block, *args), kwargs)


def _under_callers_modes(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    modes, _call.modes = _call.modes, None
    if not modes:
        return function(*args, **kwargs)
    internals.push_dispatch_modes(modes)
    try:
        return function(*args, **kwargs)
    finally:
        _call.modes = internals.pop_dispatch_modes()


class Tracer:
    """The graphs of all of one model's blocks of one class."""

    def __init__(self) -> None:
        self.way = _WHOLE
        self.obstacle: str | None = None

    @cached_property
    def functions(self) -> dict[str, Callable[..., Any]]:
        whole, pieces = _copy_of(_forward), _copy_of(_forward)
        return {
            _WHOLE: torch.compile(whole, backend=_backend, fullgraph=True),
            _PIECES: internals.never_failing_to_compile(torch.compile(pieces, backend=_backend)),
            _KNOWN_GRAPHS: internals.without_compiling(whole),
        }

    def __reduce__(self) -> Any:
        return type(self), ()


class BlockForward(PatchedForward):
    def __init__(self, module: nn.Module, tracer: Tracer) -> None:
        super().__init__(module)
        self.tracer = tracer
        self._reported: list[str] = []
        self._shown: object = None

    @internals.hidden_from_dynamo
    def run(self, caller: FrameType | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        repeated = internals.current_autograd_number()
        if repeated is not None:
            return self._run(self.choices.made_for(repeated) or _STOCK, args, kwargs, [])
        if not self.active:
            self.choices.record(_STOCK)
            self.remove()
            return self.stock(*args, **kwargs)
        tensors = [given for given in (*args, *kwargs.values()) if isinstance(given, Tensor | Proxy)]
        if _call.block is not None or not all(map(is_ordinary, tensors)) or norms.is_watched():
            self.choices.record(_UNTRACED)
            return self.stock(*args, **kwargs)
        if (obstacle := _obstacle_within(self.module)) is not None:
            self.choices.record(_UNTRACED)
            self._show([], obstacle, "put hooks, sharding and offloading on whole blocks, not on their parts")
            return self.stock(*args, **kwargs)
        return self._trace(args, kwargs)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer, since = self.tracer, internals.next_autograd_number()
        way = first_way = tracer.way
        obstacle, graphs = tracer.obstacle, list[Sites]()
        try:
            result = self._run(way, args, kwargs, graphs)
        except Exception as error:
            if way != _WHOLE or graphs:
                raise
            way, obstacle = _after(error)
        if way != first_way:
            # Nothing has run yet. Bad input raises the stock error here, and leaves the tracer as it was.
            result = self._run(way, args, kwargs, graphs)
            tracer.way, tracer.obstacle = way, obstacle
        self.choices.record(way, since)
        if way == _KNOWN_GRAPHS:
            self._show(graphs, None if graphs else obstacle, _FEWER_GRAPHS)
        else:
            self._show(graphs, obstacle if graphs or obstacle else "Dynamo has skipped it", _MEND_THE_BREAK)
        return result

    def _run(self, way: str, args: tuple[Any, ...], kwargs: dict[str, Any], graphs: list[Sites]) -> Any:
        if way in (_STOCK, _UNTRACED):
            return self.stock(*args, **kwargs)
        function = self.tracer.functions[way]
        _call.block, _call.graphs, norms.thread.may_defer = self.module, graphs, way != _PIECES
        # Dynamo traces nothing under a dispatch mode, such as a profiler's. A whole graph gets them back.
        modes = _call.modes = internals.pop_dispatch_modes() if way == _WHOLE else []
        try:
            return function(self.function or type(self.module).forward, self.module, args, kwargs)
        finally:
            internals.push_dispatch_modes(modes)
            _call.block, _call.modes, norms.thread.may_defer = None, None, True

    def _show(self, graphs: list[Sites], obstacle: str | None, advice: str) -> None:
        """Bring the report up to date."""
        report, state = self.report, (id(self.report), obstacle, *map(id, graphs))
        if state == self._shown:
            return
        for name in self._reported:
            report.forget(name)
        self._shown, self._reported, seen = state, [], Counter[str]()
        for path, finding in itertools.chain(*graphs):
            name = ".".join(filter(None, (self.name, path)))
            name += f"/{finding.what}" if finding.what != "norm" or not path else ""
            seen[name] += 1
            name += f"#{seen[name]}" if seen[name] > 1 else ""
            self._reported.append(name)
            report.forget(name)
            if finding.obstacle is None:
                report.note_fused(name, finding.fused_as)
            else:
                report.note_skipped(name, finding.obstacle)
        if not report.skipped:
            report.advice = None
        if obstacle is not None:
            self._reported.append(self.name)
            report.note_skipped(self.name, obstacle)
            report.advice = advice
            kind = type(self.module).__name__
            report.warn_once(f"normkit runs what it cannot trace of {kind} as patch(model) would: {obstacle}")


_FEWER_GRAPHS = "pass use_cache=False when training, or raise torch._dynamo.config.cache_size_limit"
_MEND_THE_BREAK = "run with TORCH_LOGS=graph_breaks to see the lines that Dynamo cannot trace"


def _after(error: Exception) -> tuple[str, str]:
    """How to go on when a block could not be made one graph, and why."""
    if internals.is_recompile_limit(error):
        return _KNOWN_GRAPHS, "it has passed Dynamo's recompile limit"
    first_line = str(error).strip().partition("\n")[0]
    return _PIECES, f"Dynamo cannot make one graph of it ({first_line})"


def _obstacle_within(block: nn.Module) -> str | None:
    """Dynamo does not notice hooks that come later, and offloading's wrappers are not fit to be traced."""
    if internals.has_global_hooks():
        return "there are hooks on all modules"
    for part in internals.descendants(block):
        if internals.has_hooks(part):
            return "one of its parts has hooks"
        if "forward" in vars(part) and is_wrapped(part):
            return "the forward of one of its parts has been wrapped, as for offloading"
    return None


def _copy_of(function: Any) -> Callable[..., Any]:
    """Dynamo keeps and counts graphs for each code object, and notes changing shapes by its name."""
    return FunctionType(
        function.__code__.replace(co_name=f"normkit_block_{next(_numbers)}"), function.__globals__
    )


def _backend(graph_module: GraphModule, example_inputs: Any) -> Callable[..., Any]:
    paths = {} if _call.block is None else {str(id(part)): path for path, part in _call.block.named_modules()}
    sites = [
        (next((paths[module] for module in reversed(finding.modules) if module in paths), ""), finding)
        for finding in fuse_module(graph_module)
    ]
    _prepare_to_run(graph_module)
    forward = graph_module.forward

    def run(*inputs: Any) -> Any:
        if _call.block is not None:
            _call.graphs.append(sites)
        return _under_callers_modes(forward, inputs, {})

    return run


def _prepare_to_run(graph_module: GraphModule) -> None:
    for module in graph_module.modules():
        if isinstance(module, GraphModule):
            take_shortcuts(module.graph)
            for node in module.graph.nodes:
                # Dynamo's stand-in counts on a compiler: by itself it would draw dropout afresh.
                if internals.is_traced_checkpoint(node):
                    node.target = _checkpoint
            module.recompile()


def _checkpoint(body: GraphModule, *inputs: Any, **options: Any) -> Any:
    return checkpoint(
        body, *inputs, **{**options, **internals.checkpoint_options(body), "use_reentrant": False}
    )
