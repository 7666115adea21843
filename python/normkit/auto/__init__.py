"""Importing this patches each model that transformers or diffusers loads from then on.

The first rank logs one report, after the first optimiser step or else as the process ends.
"""

import atexit
import inspect
import logging
import multiprocessing
import os
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

from torch import distributed, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from normkit._after_import import after_import
from normkit.backend import is_disabled
from normkit.patching import PatchReport, patch

# By the module that defines them: a base class, and its class methods that return a model.
_LOADERS = {
    "transformers.modeling_utils": ("PreTrainedModel", "from_pretrained", "_from_config"),
    "diffusers.models.modeling_utils": ("ModelMixin", "from_pretrained"),
    "diffusers.configuration_utils": ("ConfigMixin", "from_config"),
    "diffusers.loaders.single_file_model": ("FromOriginalModelMixin", "from_single_file"),
}
_NO_MODEL = "normkit.auto has seen no model that transformers or diffusers loaded. Call normkit.patch"

log = logging.getLogger("normkit.auto")
_is_loading = ContextVar("is_loading", default=False)
_reports: list[tuple[str, PatchReport]] = []


def _patching(loader: Any) -> Any:
    @wraps(loader)
    def load(*args: Any, **kwargs: Any) -> Any:
        # A loader calls others, for the model's parts and for its shell without weights.
        is_outermost, token = not _is_loading.get(), _is_loading.set(True)
        try:
            loaded = loader(*args, **kwargs)
        finally:
            _is_loading.reset(token)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if is_outermost and isinstance(model, nn.Module) and not is_disabled():
            _reports.append((type(model).__name__, patch(model)))
        return loaded

    return load


def _wrap_loaders(class_name: str, methods: list[str], module: ModuleType) -> None:
    cls = getattr(module, class_name)
    for method in methods:
        setattr(cls, method, classmethod(_patching(inspect.getattr_static(cls, method).__func__)))


@cache
def _log_once() -> None:
    is_in_a_group = distributed.is_available() and distributed.is_initialized()
    if (distributed.get_rank() if is_in_a_group else int(os.environ.get("RANK", 0))) or is_disabled():
        return
    # The user has asked for this by importing us, so it shows whatever level the trainer has set.
    log.setLevel(log.level or logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
    sections = [f"{name}, {report}" for name, report in _reports]
    log.info("\n".join(sections) or _NO_MODEL)


for _module, (_class_name, *_methods) in _LOADERS.items():
    after_import(_module, partial(_wrap_loaders, _class_name, _methods))
register_optimizer_step_post_hook(
    lambda *_: _log_once() if any(r.has_seen_a_step for _, r in _reports) else None
)
# A data loader's worker imports the script again, and has nothing to tell.
atexit.register(lambda: _log_once() if _reports or multiprocessing.parent_process() is None else None)
