"""Which frames Dynamo is shown, and which backend gets their graphs."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx

from normkit._torch_internals import BEFORE_2_7, find

Backend = Callable[..., Any]


def wrap_backend_of_current_graph(wrap: Callable[[Backend], Backend]) -> None:
    """Change the backend of the one graph that Dynamo is tracing now, unless that is for an export."""
    try:
        graph: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        if not graph.export:
            graph.compiler_fn = wrap(graph.compiler_fn)
    except AttributeError as error:
        warnings.warn(f"normkit cannot fuse under torch.compile: {error}", RuntimeWarning, stacklevel=2)


def find_backend(backend: str | Backend) -> Backend:
    """The backend that ``torch.compile(backend=...)`` would use."""
    import torch._dynamo

    return _inductor if backend == "inductor" else torch._dynamo.lookup_backend(backend)


def _inductor(graph: fx.GraphModule, inputs: Any, mode: str | None = None, options: Any = None) -> Any:
    import torch._inductor

    of_mode = torch._inductor.list_mode_options(mode) if mode else {}
    return torch._inductor.compile(graph, inputs, {**of_mode, **(options or {})})


def is_dynamo_off() -> bool:
    dynamo = torch._dynamo
    is_eager = dynamo.eval_frame._stance.stance == "force_eager"
    return is_eager or dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


set_frame_callback = find("_C._dynamo.eval_frame.set_eval_frame")
"""The callback is shown each Python frame for which it has given no code that fits, before that runs.

This returns the earlier one, and is the only safe way to read it. In torch 2.6 and 2.7 each call of
``get_eval_frame_callback`` takes a reference from its result, even from None, until the process crashes.
"""


def has_own_dynamo(function: object) -> bool:
    """Whether the function went through ``torch.compile`` or ``torch.compiler.disable``."""
    return hasattr(function, "_torchdynamo_orig_callable")


def is_resumed(code: Any) -> bool:
    """Whether this is the rest of a function after a cut."""
    return bool(code.co_name.startswith("torch_dynamo_resume_in"))


@cache
def untraced_frame(*, with_callees: bool, for_good: bool = False) -> Any:
    """A callback's answer. Unless it is for good, the code stays open to someone's torch.compile."""
    if BEFORE_2_7:
        return None
    types: Any = torch._dynamo.types
    callees = types.FrameAction.SKIP if with_callees else types.FrameAction.DEFAULT
    return types.ConvertFrameReturn(types.FrameExecStrategy(types.FrameAction.SKIP, callees), for_good)


def reopen(code: Any) -> None:
    """Before torch 2.7, to leave a frame untraced marks its code for good."""
    if BEFORE_2_7:
        torch._C._dynamo.eval_frame.reset_code(code)


def only_passes_on(frame: Any) -> bool:
    """Whether no one would want this frame traced: it is Dynamo's own, or on the way into a module."""
    is_dynamos = frame.f_globals.get("__name__", "").startswith(("torch._dynamo.", "torch._compile"))
    return bool(
        is_dynamos or frame.f_code.co_name in ("_wrapped_call_impl", "_call_impl", "is_dynamo_compiling")
    )
