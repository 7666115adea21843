"""Runs a function as soon as a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action) -> None:
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Lets the other finders find the module, and adds one step to its loading."""

    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, spec.loader, self._action)
        return spec


class _Loader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, action: Action) -> None:
        self._spec, self._loader, self._action = spec, loader, action

    def exec_module(self, module: ModuleType) -> None:
        # Tracebacks and `inspect` ask the module's loader for its source.
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)
