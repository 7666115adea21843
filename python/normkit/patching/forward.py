"""How patch takes over a module: it sets ``forward`` on the instance, as libraries that wrap modules do.

The module keeps its class. So FSDP, parametrizations and registries of classes can come before or after.
"""

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import lru_cache, update_wrapper
from types import FrameType, FunctionType, MethodType
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from normkit import _torch_internals
from normkit.patching.graph.backend import fuse_current_graph
from normkit.patching.report import PatchReport

_Choice = TypeVar("_Choice")
_KEPT_AS = "normkit_forward"


class Choices(Generic[_Choice]):
    """The path that each call took, so that a checkpoint's recomputation can take it again.

    Otherwise it would save other tensors, as after a hook has come or gone. Autograd numbers its nodes in
    order, and the node that asks for a recomputation was made in the call that is repeated.
    """

    def __init__(self) -> None:
        self._changes: list[tuple[int, _Choice]] = []
        self._checkpoint: Callable[[], object] = lambda: None

    def record(self, choice: _Choice, since: int | None = None) -> None:
        if not self._changes or self._changes[-1][1] != choice:
            number = _torch_internals.next_autograd_number() if since is None else since
            self._changes = [*self._changes[-63:], (number, choice)]
        if inspect.isfunction(hook := _torch_internals.current_pack_hook()):
            self._checkpoint = weakref.ref(hook)

    def made_for(self, number: int) -> _Choice | None:
        """None if no call has been recorded, so that the stock code must have run."""
        earlier = (choice for since, choice in reversed(self._changes) if since <= number)
        return next(earlier, self._changes[0][1] if self._changes else None)

    def may_be_repeated(self) -> bool:
        return self._checkpoint() is not None

    def __reduce__(self) -> Any:
        return type(self), ()


class PatchedForward:
    """What a patched module's forward needs to know. Subclasses say how it runs outside Dynamo."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.active, self.name, self.report = module, True, "", PatchReport({}, {})
        self.choices: Choices[Any] = Choices()
        self.function = own_function(module)

    def run(self, caller: FrameType | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return (self.function or type(self.module).forward)(self.module, *args, **kwargs)

    def install(self, name: str, report: PatchReport) -> None:
        self.active, self.name, self.report = True, name, report
        attributes = vars(self.module)
        forward = attributes.pop("forward") if is_wrapped(self.module) else self._method()
        # In this order: see __setstate__.
        attributes.pop("forward", None)
        attributes.update({_KEPT_AS: self, "forward": forward, _torch_internals.REPLICATE: self.replicate})

    def remove(self) -> None:
        """While a wrapper or a checkpoint needs this object it stays, and new calls run the stock code."""
        self.active, attributes = False, vars(self.module)
        if self.choices.may_be_repeated() or is_wrapped(self.module):
            return
        if _is_patched(attributes.get("forward")):
            del attributes["forward"]
            if self.function is not None:
                attributes["forward"] = MethodType(self.function, self.module)
        for name in (_KEPT_AS, _torch_internals.REPLICATE):
            attributes.pop(name, None)

    def replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, and the replica must not call the original."""
        replica: nn.Module = getattr(type(self.module), _torch_internals.REPLICATE)(self.module)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), module=replica, choices=Choices())
        vars(replica).pop("forward", None)
        twin.install(self.name, self.report)
        twin.active = self.active
        return replica

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle restores a method by looking its name up on the module, which has no attributes yet.
        vars(self).update(state)
        vars(self.module).setdefault("forward", self._method())

    def _method(self) -> MethodType:
        return MethodType(_in_place_of(self.function or type(self.module).forward), self.module)


def _enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    patched = getattr(module, _KEPT_AS, None)
    if patched is None:
        return type(module).forward(module, *args, **kwargs)
    if not torch.compiler.is_dynamo_compiling():
        return patched.run(sys._getframe(1).f_back, args, kwargs)
    if patched.active and not _torch_internals.is_exporting():
        fuse_current_graph()
    return (patched.function or type(module).forward)(module, *args, **kwargs)


@lru_cache(maxsize=1024)
def _in_place_of(stock: Any) -> Callable[..., Any]:
    """A forward that passes for the stock one. TorchScript compiles that one's source, in this one's scope.

    It must be a plain function. Dynamo would tell callable objects apart, and trace each block afresh.
    """
    enter = _enter

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return enter(self, args, kwargs)

    scope = (
        {**stock.__globals__, **inspect.getclosurevars(stock).nonlocals} if inspect.isfunction(stock) else {}
    )
    # Dynamo's compiled code is tied to one scope, and is kept with the code object. So that is copied too.
    function: Any = FunctionType(forward.__code__.replace(), scope, closure=forward.__closure__)
    update_wrapper(function, stock)
    function.__name__, function.normkit_entry = "forward", function
    return function  # type: ignore[no-any-return]


def patched_forward(module: nn.Module) -> PatchedForward | None:
    return vars(module).get(_KEPT_AS)


def is_wrapped(module: nn.Module) -> bool:
    """Whether another library has put code around the module's forward, as offloading does."""
    forward = vars(module).get("forward")
    return forward is not None and not (isinstance(forward, MethodType) and forward.__self__ is module)


def own_function(module: nn.Module) -> Callable[..., Any] | None:
    """What someone has bound to this one instance as its forward. A removed wrapper leaves the class's."""
    forward: Any = vars(module).get("forward")
    if _is_patched(forward) or is_wrapped(module):
        return getattr(patched_forward(module), "function", None)
    return None if forward is None or forward.__func__ is type(module).forward else forward.__func__


def _is_patched(forward: object) -> bool:
    return isinstance(forward, MethodType) and getattr(forward, "normkit_entry", None) is forward.__func__
