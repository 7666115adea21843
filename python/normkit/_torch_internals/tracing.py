"""Has Dynamo trace one frame, with more cuts and less overhead than ``torch.compile`` has."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from normkit._torch_internals.dynamo import Backend, has_own_dynamo
from normkit._torch_internals.eager import accelerator


def traced_frame(
    backend: Backend, offer: tuple[Any, ...], is_cut: Callable[[nn.Module], bool], *, any_size: bool
) -> tuple[Any, Any]:
    """A callback's answer to the arguments that it was offered, and the code in that answer.

    Raises:
        Exception: Dynamo cannot trace the frame.
    """
    from torch._dynamo import codegen, config, convert_frame, decorators, hooks, symbolic_convert

    # The caller counts what it spends. FSDP's modules go unguarded by default, but layers share graphs here.
    settings = {
        **dict.fromkeys(("cache_size_limit", "accumulated_cache_size_limit"), sys.maxsize),
        **dict.fromkeys(("allow_empty_graphs", "allow_unspec_int_on_nn_module"), True),
        **dict.fromkeys(("skip_fsdp_guards", "error_on_recompile", "capture_scalar_outputs"), False),
        **dict.fromkeys(("record_runtime_overhead", "rewrite_assert_with_torch_assert"), False),
    }
    frame, cache_entry, frame_state = offer
    with convert_frame.compile_lock, ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        _hide_from_dispatch_modes(stack)
        stack.enter_context(config.patch({key: on for key, on in settings.items() if hasattr(config, key)}))
        _add_cuts(stack, is_cut)
        _leave_the_device_off(stack)
        settle_questions_about_triton()
        _replace(stack, decorators, "disable", _disable_cheaply)
        _replace(stack, codegen.PyCodegen, "load_import_from", _import_cheaply)
        if not hasattr(config, "allow_empty_graphs"):
            _replace(
                stack,
                symbolic_convert.InstructionTranslator,
                "symbolic_locals_contain_module_class",
                lambda *_: True,
            )
        if any_size:
            _make_sizes_symbolic(stack)
        convert: Any = convert_frame.convert_frame_assert(backend, one_graph=False)
        answer = convert(frame, cache_entry, hooks.Hooks(), frame_state)
    guarded = getattr(answer, "guarded_code", answer)
    if not hasattr(guarded, "code"):
        raise RuntimeError(getattr(answer, "skip_reason", None) or "Dynamo has skipped it")
    return answer, guarded.code


def _replace(stack: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until the stack closes, the function is called through ``around``, as its first argument."""
    from unittest import mock

    original = getattr(owner, name)
    stack.enter_context(
        mock.patch.object(owner, name, lambda *args, **named: around(original, *args, **named))
    )


def _hide_from_dispatch_modes(stack: ExitStack) -> None:
    """Until the guards are made. Those note whether a mode is on, and would else fail in every call."""
    hidden = stack.enter_context(ExitStack())
    hidden.enter_context(torch.utils._python_dispatch._disable_current_modes())

    def with_the_modes(original: Any, *args: Any, **named: Any) -> None:
        hidden.close()
        original(*args, **named)

    _replace(stack, torch._dynamo.guards.CheckFunctionManager, "__init__", with_the_modes)


call_size, call_stride, call_storage_offset = Tensor.size, Tensor.stride, Tensor.storage_offset


def _import_cheaply(original: Any, generator: Any, module: str, name: str) -> None:
    """Dynamo's own functions of those names take 30 us for each size that a graph is told."""
    original(
        generator, __name__ if name in ("call_size", "call_stride", "call_storage_offset") else module, name
    )


def _disable_cheaply(original: Any, function: Any = None, *args: Any, **named: Any) -> Any:
    """Our graphs hide themselves, at no cost for each call."""
    is_hidden = getattr(function, "__module__", None) == "normkit.patching.frames"
    return function if is_hidden else original(function, *args, **named)


def _leave_the_device_off(stack: ExitStack) -> None:
    """Dynamo reads its stream and its random state. A checkpoint raises if that starts the device."""
    if (device := accelerator()) is None or torch.get_device_module(device).is_initialized():
        return

    def without_a_stream(original: Any, *args: Any) -> Any:
        with ExitStack() as inner:
            _replace(inner, torch.accelerator, "is_available", lambda _: False)
            return original(*args)

    for name in ("get_rng_state", "set_rng_state"):
        _replace(stack, torch.cuda, name, lambda *_: None)
    if hasattr(streams := getattr(torch._dynamo.variables, "streams", None), "SymbolicStreamState"):
        _replace(stack, streams.SymbolicStreamState, "__init__", without_a_stream)  # type: ignore[union-attr]


def settle_questions_about_triton() -> None:
    """Under transfer_to_npu, with triton installed, Dynamo fails on asking the NPU for a CUDA capability.

    It caches the answers, so they are given here, as on a host with no GPU.
    """
    if "torch_npu.contrib.transfer_to_npu" in sys.modules:
        with ExitStack() as stack:
            _replace(stack, torch.cuda, "is_available", lambda _: False)
            for name, ask in [*vars(torch.utils._triton).items(), *vars(torch._dynamo.utils).items()]:
                if name.startswith("has_triton") and hasattr(ask, "cache_info"):
                    ask()


def _make_sizes_symbolic(stack: ExitStack) -> None:
    """``dynamic=True`` would do that to each float too, such as an epsilon, and tie sizes that are equal."""
    from torch._dynamo import config, variables
    from torch.fx.experimental import _config

    def symbolic(original: Any, *args: Any, **named: Any) -> Any:
        with config.patch(assume_static_by_default=False):
            return original(*args, **named)

    stack.enter_context(_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
    _replace(stack, variables.builder, "_automatic_dynamic", symbolic)


def _add_cuts(stack: ExitStack, is_cut: Callable[[nn.Module], bool]) -> None:
    """Dynamo would take these into the graph, where they behave only nearly as the stock Python does."""
    from torch._dynamo import exc, side_effects, symbolic_convert, variables

    def cut(owner: Any, method: str, what: str, applies: Callable[..., Any] = lambda *_: True) -> None:
        def around(original: Any, *args: Any, **named: Any) -> Any:
            if applies(*args):
                raise exc.Unsupported(f"{what} runs as stock Python")
            return original(*args, **named)

        _replace(stack, owner, method, around)

    def is_older_than_the_call(_: Any, changed: Any) -> bool:
        is_older = type(changed.mutation_type).__name__.endswith("Existing")
        return is_older and "Cell" not in type(changed).__name__

    def is_reentrant(_: Any, __: Any, ___: Any, options: Any) -> bool:
        return "use_reentrant" not in options or options["use_reentrant"].as_python_constant() is not False

    def call_wrapped(original: Any, function: Any, *args: Any) -> Any:
        """A cache of constants, such as a test for a library, may be looked through."""
        wrapper = function.wrapper_obj
        if not has_own_dynamo(wrapper):
            result = original(function, *args)
            is_cached = hasattr(wrapper, "cache_info") and not wrapper.__module__.startswith("torch.")
            if not is_cached or result.is_python_constant():
                return result
        raise exc.Unsupported("a cached or compiled function runs as stock Python")

    def call_in_try(original: Any, frame: Any, *args: Any) -> None:
        """A graph has no except clause, for an operator that raises as it runs."""
        nodes = len(frame.output.graph.nodes)
        original(frame, *args)
        if len(frame.output.graph.nodes) > nodes and _has_except_clause(frame):
            raise exc.Unsupported("a try block runs as stock Python")

    _replace(stack, symbolic_convert.InstructionTranslatorBase, "call_function", call_in_try)
    module, checkpoint = (
        variables.UnspecializedNNModuleVariable,
        variables.higher_order_ops.CheckpointHigherOrderVariable,
    )
    cut(
        module,
        "call_function",
        "a hooked, wrapped or skipped module",
        lambda called, *_: is_cut(called.value),
    )
    cut(variables.AutogradFunctionVariable, "call_apply", "an autograd.Function")
    cut(variables.TensorVariable, "method_register_hook", "a hook on a tensor")
    cut(side_effects.SideEffects, "check_allowed_side_effect", "a change of state", is_older_than_the_call)
    cut(checkpoint, "call_function", "a reentrant checkpoint", is_reentrant)
    _replace(stack, variables.functions.WrapperUserFunctionVariable, "call_function", call_wrapped)


def _has_except_clause(frame: Any) -> bool:
    entry = getattr(frame.current_instruction, "exn_tab_entry", None)  # From Python 3.11 on.
    for handler in [entry.target] if entry else [block.target for block in frame.block_stack]:
        start = frame.indexof[handler]
        names = [
            step.opname for step in frame.instructions[start : start + 8] if step.opname != "PUSH_EXC_INFO"
        ]
        if names[0] == "POP_TOP" or any("EXC_MATCH" in name for name in names):
            return True
    return False
