"""How patch takes over a module: it sets ``forward`` on the instance, as libraries that wrap modules do.

The module keeps its class. So FSDP, parametrizations and registries of classes can come before or after.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from normkit._torch_internals import MISSING
from normkit._torch_internals.dynamo import has_own_dynamo, set_frame_callback, wrap_backend_of_current_graph
from normkit._torch_internals.eager import hidden_from_dynamo
from normkit._torch_internals.modules import REPLICATE, is_wrapped, traceable_namespaces
from normkit.patching.calls import TracedCalls
from normkit.patching.frames import ENTRY
from normkit.patching.graph.backend import fusing
from normkit.patching.graph.skipping import EVERY_KIND, skipped_now
from normkit.patching.scope import Scope

_KEPT_AS = "normkit_forward"
_ATTRIBUTES = (_KEPT_AS, REPLICATE, "__reduce_ex__")
_BY_MODULE_ID: WeakValueDictionary[str, "PatchedForward"] = WeakValueDictionary()


class PatchedForward(TracedCalls):
    """What a patched module's forward needs to know."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.function = _own_function(module)

    def install(self, name: str, scope: Scope, in_place: bool) -> None:
        self.active, self.name, self.scope, self.in_place, self.shown = True, name, scope, in_place, set()
        self.type = type(self.module)
        self.namespaces = traceable_namespaces(self.type)
        attributes = vars(self.module)
        method = MethodType(_in_place_of(self.function or self.type.forward), self.module)
        for holder, key in _held_by_wrappers(self.module):
            holder[key] = method
        if not is_wrapped(self.module):
            attributes["forward"] = method
        attributes.update(zip(_ATTRIBUTES, (self, self.replicate, self.reduce), strict=True))
        _BY_MODULE_ID[str(id(self.module))] = self

    def remove(self) -> None:
        """While a wrapper or a checkpoint needs this object it stays, and new calls run the stock code."""
        self.active, attributes = False, vars(self.module)
        if self.choices.may_be_repeated() or (
            is_wrapped(self.module) and not any(_held_by_wrappers(self.module))
        ):
            return
        stock = MethodType(self.function or type(self.module).forward, self.module)
        for holder, key in _held_by_wrappers(self.module):
            holder[key] = stock
        if _is_ours(attributes.get("forward")):
            del attributes["forward"]
            if self.function is not None:
                attributes["forward"] = stock
        for name in _ATTRIBUTES:
            attributes.pop(name, None)

    def replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, and the replica must not call the original."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        vars(replica).pop("forward", None)
        return _patched_again(lambda: replica, (), *self._settings())

    def reduce(self, protocol: int) -> Any:
        """Nor must a ``copy.copy``. Pickles are written the same way."""
        reduced: Any = type(self.module).__reduce_ex__(self.module, protocol)
        create, args, *rest = reduced
        if rest and isinstance(rest[0], dict):
            ours = (*_ATTRIBUTES, "forward") if _is_ours(rest[0].get("forward")) else _ATTRIBUTES
            rest[0] = {name: value for name, value in rest[0].items() if name not in ours}
        return _patched_again, (create, args, *self._settings()), *rest

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "settings": self._settings()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(state["module"])  # type: ignore[misc]
        self.function, active, *settings = state["settings"]
        self.install(*settings)
        self.active = active

    def _settings(self) -> tuple[Any, ...]:
        return self.function, self.active, self.name, self.scope, self.in_place


def _patched_again(create: Callable[..., nn.Module], args: tuple[Any, ...], *settings: Any) -> nn.Module:
    module = create(*args)
    object.__new__(PatchedForward).__setstate__({"module": module, "settings": settings})
    return module


def _enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The way in for Dynamo, which may take this frame or leave it."""
    patched = getattr(module, _KEPT_AS, None)
    if patched is None or not torch.compiler.is_dynamo_compiling():
        return (
            _call_traced(module, args, kwargs) if patched else type(module).forward(module, *args, **kwargs)
        )
    if patched.active:
        fuse_current_graph()
    stock = patched.function
    # The class's forward is looked up in each call, since trainers replace it after they load a model.
    for namespace in patched.namespaces if type(module) is patched.type else ():
        if stock is None and "forward" in namespace:
            stock = namespace["forward"]
    return (stock or type(module).forward)(module, *args, **kwargs)


@hidden_from_dynamo
def _call_traced(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    stock = getattr(vars(module).get(_KEPT_AS), "function", None) or type(module).forward
    return _traced_within_decorators(stock)(module, *args, **kwargs)


def fuse_current_graph(every_norm: bool = False) -> None:
    """Called from code that someone's torch.compile is tracing: that graph will go through the pass."""

    def skipped_in(module_id: str) -> frozenset[str] | None:
        patched = _BY_MODULE_ID.get(module_id)
        if patched is None or not patched.active:
            return EVERY_KIND - {"norm"} | skipped_now().kinds if every_norm else None
        skipped = skipped_now(patched.scope.skip)
        return None if skipped.has(patched.name) else skipped.kinds_in(patched.name)

    wrap_backend_of_current_graph(partial(fusing, skipped_in=skipped_in))


@lru_cache(maxsize=1024)
def _in_place_of(stock: Any) -> Callable[..., Any]:
    """A forward that passes for the stock one. TorchScript compiles that one's source, in this one's scope.

    It must be a plain function. Dynamo would tell callable objects apart, and trace each block afresh.
    """
    # Only now, since it imports Dynamo, which takes seconds.
    torch.compiler.assume_constant_result(fuse_current_graph)  # type: ignore[no-untyped-call]
    # Dynamo keeps and counts graphs with the code object, so each class has a copy.
    enter, call_traced = _copy(_enter, ()), _call_traced
    is_compiling = torch.compiler.is_dynamo_compiling
    set_callback: Any = (lambda _: None) if MISSING else set_frame_callback

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return enter(self, args, kwargs)
        set_callback(callback := set_callback(None))
        is_someones_compile = callback is not None and not hasattr(callback, "is_normkits")
        return (enter if is_someones_compile else call_traced)(self, args, kwargs)

    scope = (
        {**stock.__globals__, **inspect.getclosurevars(stock).nonlocals} if inspect.isfunction(stock) else {}
    )
    function: Any = FunctionType(forward.__code__.replace(co_name=ENTRY), scope, closure=forward.__closure__)
    update_wrapper(function, stock)
    function.__name__, function.normkit_entry = "forward", function
    return function  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _traced_within_decorators(stock: Any) -> Callable[..., Any]:
    """The same decorators round a forward that is traced.

    They run as stock Python. transformers checkpoints a layer in one, and the backward calls what is inside.
    """
    if not inspect.isfunction(stock):
        return stock  # type: ignore[no-any-return]
    inner, cells = getattr(stock, "__wrapped__", None), stock.__closure__ or ()
    is_closed = has_own_dynamo(stock) or "__code__" in stock.__code__.co_names
    if not is_closed and inspect.isfunction(inner) and CellType(inner) in cells:
        traced = CellType(_traced_within_decorators(inner))
        return _copy(stock, tuple(traced if cell == CellType(inner) else cell for cell in cells))
    function = own_copy(stock)

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patched = vars(module).get(_KEPT_AS)
        return function(module, *args, **kwargs) if patched is None else patched.run(function, args, kwargs)

    return update_wrapper(hidden_from_dynamo(forward), stock)


@lru_cache(maxsize=1024)
def own_copy(function: Any) -> Callable[..., Any]:
    """With code of its own, it neither meets nor leaves graphs that count against someone's torch.compile."""
    return _copy(function, function.__closure__ or ())


def _copy(function: Any, cells: tuple[CellType, ...]) -> Callable[..., Any]:
    twin = FunctionType(function.__code__.replace(), function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(twin, function)


def patched_forward(module: nn.Module) -> PatchedForward | None:
    return vars(module).get(_KEPT_AS)


def is_out_of_reach(module: nn.Module) -> bool:
    """Whether a wrapper holds the stock forward where it cannot be replaced."""
    return is_wrapped(module) and patched_forward(module) is None and not any(_held_by_wrappers(module))


def _held_by_wrappers(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """Where the hooks of accelerate and of diffusers, as for offloading, keep the forward that they wrap."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    for holder in (vars(module), *map(vars, references)) if is_wrapped(module) else ():
        for key in ("_old_forward", "original_forward", "forward"):
            if isinstance(holder.get(key), MethodType) and holder[key].__self__ is module:
                yield holder, key


def _own_function(module: nn.Module) -> Callable[..., Any] | None:
    """What someone has bound to this one instance as its forward. A removed wrapper leaves the class's."""
    held = [holder[key] for holder, key in _held_by_wrappers(module)]
    forward: Any = held[0] if held else vars(module).get("forward")
    if not isinstance(forward, MethodType) or _is_ours(forward) or forward.__func__ is type(module).forward:
        return None
    return forward.__func__


def _is_ours(forward: object) -> bool:
    return isinstance(forward, MethodType) and getattr(forward, "normkit_entry", None) is forward.__func__
