"""Opens the patched models that normkit 0.1 and 0.2 pickled, which name classes that are gone.

Each patched module is patched again. What 0.2 fused round a norm was written in the module that owns it, so
that is patched too. A pickle has no way up to an owner: it is looked for once the whole pickle has been read.
"""

import gc
import sys
from types import ModuleType
from typing import Any

from torch import nn

from normkit.patching import blocks, forward
from normkit.patching.choice_log import ChoiceLog
from normkit.patching.forward import PatchedForward, patched_forward
from normkit.patching.model import install
from normkit.patching.report import PatchReport
from normkit.patching.scope import Scope

_loaded: list[nn.Module] = []


class _Forward(PatchedForward):
    def __setstate__(self, state: dict[str, Any]) -> None:
        scope = vars(state["report"]).setdefault("scope", Scope(state["report"]))
        self.__class__ = PatchedForward  # type: ignore[assignment]
        settings = state["function"], state["active"], state["name"], scope, False
        PatchedForward.__setstate__(self, {"module": state["module"], "settings": settings})
        _loaded.append(state["module"])


def _new_patched_norm(stock: type[nn.Module]) -> nn.Module:
    norm = object.__new__(stock)
    PatchedForward(norm).install(stock.__name__, Scope(PatchReport()), False)
    _loaded.append(norm)
    return norm


class _Gone:
    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _EndOfThePickle(_Gone):
    """Nothing keeps it but the unpickler."""

    def __del__(self) -> None:
        if not _loaded:
            return
        modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]
        parents = {
            child: parent for parent in modules if "training" in vars(parent) for child in parent.children()
        }
        while _loaded:
            _patch_again(_loaded.pop(), parents)


def _patch_again(module: nn.Module, parents: dict[nn.Module, nn.Module]) -> None:
    vars(module).pop("normkit_site", None)
    patched = patched_forward(module)
    if patched is None or not patched.active:
        return
    vars(patched.scope.report).pop("scope", None)
    owner, name = module, patched.name
    while owner in parents and (
        (owner is module and blocks.may_be_a_norm(module)) or blocks.is_torchs(owner)
    ):
        owner, name = parents[owner], name.rpartition(".")[0]
    if owner in blocks.outermost_blocks(owner):
        install(owner, name, patched.scope, trace=True)


_NAMES: dict[str, dict[str, Any]] = {
    "norms": {"NormForward": _Forward, "_new_patched_norm": _new_patched_norm},
    "tracing": {"BlockForward": _Forward, "Tracer": _EndOfThePickle},
    "recognition": {"Recogniser": _EndOfThePickle},
    "expression": {"Site": _Gone},
    "sites": {"Ending": _EndOfThePickle},
}
for _module, _names in _NAMES.items():
    sys.modules[f"{__package__}.{_module}"] = ModuleType(f"{__package__}.{_module}")
    vars(sys.modules[f"{__package__}.{_module}"]).update(_names)
vars(forward)["Choices"] = ChoiceLog
