"""Registers the DTensor strategies as soon as DTensor is imported, before or after normkit.

Importing DTensor ourselves would add 0.7 s to every start. Registering on first use would miss calls that
torch.compile traces, and an op that is called under inference mode, which DTensor sees before we do.
"""

import importlib.util
import sys
import warnings
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_DTENSOR = "torch.distributed.tensor"


def _register() -> None:
    try:
        from normkit.sharding.dtensor import register_strategies

        register_strategies()
    except (ImportError, AttributeError, KeyError) as error:
        # DTensor's internals may change, and that must not break the user's import of it.
        warnings.warn(f"normkit's operators will not take DTensors: {error!r}", RuntimeWarning, stacklevel=2)


class _RegisteringLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec = spec
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        # Tracebacks and `inspect` ask the module's loader for its source.
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _register()


class _Finder:
    """Lets the other finders find DTensor, and adds one step to its loading."""

    _searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _DTENSOR or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _RegisteringLoader(spec, spec.loader)
        return spec


def register_with_dtensor() -> None:
    if _DTENSOR in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())
