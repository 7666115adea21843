"""The path that each call took, so that a checkpoint's recomputation can take it again."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from normkit._torch_internals.eager import current_pack_hook, next_autograd_number


class ChoiceLog:
    """Without this a recomputation would save other tensors, as after a hook has come or gone.

    Autograd numbers its nodes in order, and the node that asks for a recomputation was made in the call that
    is repeated. None stands for the stock code.
    """

    def __init__(self) -> None:
        self._changes: list[tuple[int, Any]] = []
        self._checkpoint: Callable[[], object] = lambda: None

    def record(self, choice: Any) -> None:
        if not self._changes or self._changes[-1][1] != choice:
            self._changes = [*self._changes[-63:], (next_autograd_number(), choice)]
        if inspect.isfunction(hook := current_pack_hook()):
            self._checkpoint = weakref.ref(hook)

    def made_for(self, number: int) -> Any:
        earlier = (choice for since, choice in reversed(self._changes) if since <= number)
        return next(earlier, self._changes[0][1] if self._changes else None)

    def may_be_repeated(self) -> bool:
        return self._checkpoint() is not None

    def __reduce__(self) -> Any:
        return type(self), ()
