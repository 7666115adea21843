"""The private or experimental names of PyTorch's that normkit uses, but for the virtual NPU's own.

Any of them may go in the next release. So none is touched at import but through `_find`, and the loss of one
fails only the feature that needs it, when it is used.
"""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from operator import attrgetter
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])
Backend = Callable[..., Any]

BEFORE_2_7 = torch.__version__ < "2.7"
MISSING: list[str] = []
REPLICATE = "_replicate_for_data_parallel"
_SUBCLASSES_THAT_TAKE_ANY_OPERATOR = ("DTensor", "AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor")

if TYPE_CHECKING:
    BatchNormBase = nn.modules.batchnorm._BatchNorm
else:
    BatchNormBase = nn.BatchNorm1d.__base__


def _find(path: str) -> Any:
    """``torch.<path>``, or a function that says that it is gone."""

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"normkit needs torch.{path} for this, which torch {torch.__version__} lacks")

    try:
        return attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(path)
        return missing


below_autograd = _find("_C._AutoDispatchBelowAutograd")
softmax_backward = _find("_softmax_backward_data")
log_softmax_backward = _find("_log_softmax_backward_data")
_functorch_active = _find("_C._are_functorch_transforms_active")


def transforms_active() -> bool:
    """Whether torch.func or forward-mode AD is on. Neither can see through a kernel."""
    return forward_ad._current_level >= 0 or _functorch_active()


def hidden_from_dynamo(kernel: _Function) -> _Function:
    """Where a compiled function falls back to eager, Dynamo would trace the Python kernels that it reaches.

    ``torch.compiler.disable`` imports Dynamo, which takes seconds. Before torch 2.7 there is no other way.
    """
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        kernel = torch.compiler.disable(kernel)  # type: ignore[no-untyped-call]
    return kernel


def surely(condition: Any) -> bool:
    """A comparison of sizes. While tracing, one that depends on a tensor's values counts as false."""
    if not isinstance(condition, torch.SymBool) or condition.node.has_hint():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def holds(condition: Any) -> bool:
    """A comparison that valid arguments pass. One that depends on a tensor's values is left to run time."""
    if not isinstance(condition, torch.SymBool) or condition.node.has_hint():
        return True if condition else False  # noqa: SIM210 (Dynamo 2.6 cannot trace bool of a size)
    torch._check(condition)  # type: ignore[no-untyped-call]
    return True


def dispatches_by_itself(tensor: Tensor) -> bool:
    """Whether this is a tensor subclass with a table of operators of its own, which cannot have ours."""
    kind = type(tensor)
    if kind.__name__ in _SUBCLASSES_THAT_TAKE_ANY_OPERATOR:
        return False
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def dtensor_internals() -> Any:
    """What a sharding strategy is made of. The public ``register_sharding`` cannot keep an empty shard."""
    from torch.distributed.tensor import DTensor, _dtensor_spec, _op_schema, placement_types

    return SimpleNamespace(
        Spec=_dtensor_spec.DTensorSpec,
        StridedShard=placement_types._StridedShard,
        OpStrategy=_op_schema.OpStrategy,
        OpSpec=vars(_op_schema).get("OpSpec") or vars(_op_schema)["PlacementStrategy"],  # up to torch 2.7
        RuntimeSchemaInfo=_op_schema.RuntimeSchemaInfo,
        register_op_strategy=DTensor._op_dispatcher.sharding_propagator.register_op_strategy,
    )


def is_cut(module: nn.Module) -> bool:
    """Whether it has hooks, its own torch.compile, or another library's code round its forward."""
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return True
    return is_wrapped(module) or module._compiled_call_impl is not None


def is_wrapped(module: nn.Module) -> bool:
    """Whether another library has put code around the module's forward, as offloading does."""
    forward = module.__dict__.get("forward")
    return forward is not None and (type(forward) is not MethodType or forward.__self__ is not module)


def traceable_namespaces(cls: type) -> tuple[Any, ...]:
    """Where Dynamo can find the forward of a class that is marked allow_in_graph, as diffusers' blocks are.

    Before torch 2.7 it cannot read these, but can look into the class itself.
    """
    namespaces = [vars(base) for base in cls.__mro__]
    depth = next(at for at, namespace in enumerate(namespaces) if "forward" in namespace)
    return () if BEFORE_2_7 else tuple(namespaces[: depth + 1])


def _has_global_hooks() -> bool:
    """With NPU_ASD_ENABLE or PERF_DUMP_CONFIG set, torch_npu replaces ``Module.__call__``, to that effect."""
    tables = nn.modules.module
    return bool(
        nn.Module.__call__ is not nn.Module._wrapped_call_impl
        or tables._global_forward_hooks
        or tables._global_forward_pre_hooks
        or tables._global_backward_hooks
        or tables._global_backward_pre_hooks
    )


def descendants(module: nn.Module) -> list[nn.Module]:
    """``module.modules()`` without the module itself, and several times as fast."""
    found = [module]
    for parent in found:
        if parent._modules:
            found += [child for child in parent._modules.values() if child is not None]
    return found[1:]


def forwards_or_cuts(module: nn.Module) -> tuple[object, ...]:
    """For each of its descendants the class's forward, or None if it cuts a graph.

    Dynamo notices no later hook, nor always a later forward.
    """
    hooked, parts = _has_global_hooks(), descendants(module)
    return tuple([None if hooked or is_cut(part) else getattr(type(part), "forward", ()) for part in parts])


def is_followed() -> bool:
    """Whether ``torch.jit.trace``, torch.func or forward-mode AD is following the operators."""
    return bool(_is_jit_tracing() or transforms_active())


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change of the tensor, or of one that was detached from it."""
    return tensor._version


_is_jit_tracing = _find("_C._is_tracing")
has_function_modes = _find("_C._is_torch_function_mode_enabled")
without_function_modes = _find("_C.DisableTorchFunction")
next_autograd_number = _find("_C._autograd._get_sequence_nr")
_current_autograd_node = _find("_C._current_autograd_node")
_top_saved_tensors_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def current_autograd_number() -> int | None:
    """The number of the node whose backward this thread is in, if it is in one."""
    node = _current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def current_pack_hook() -> object:
    """What packs saved tensors now, as inside a checkpoint. Before torch 2.8 there is no telling."""
    hooks = _top_saved_tensors_hooks and _top_saved_tensors_hooks(False)
    return hooks and hooks[0]


# The graphs that Dynamo makes


def traced_value(node: object) -> Any:
    """What Dynamo recorded as a node's result, or None."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def traced_tensor(node: object) -> Tensor | None:
    """The node's result if it is an ordinary tensor: no DTensor, other subclass or torch.func wrapper."""
    value = traced_value(node)
    is_plain = (
        type(value) is torch._subclasses.FakeTensor and value.layout == torch.strided and not value.is_nested
    )
    return value if is_plain else None


def set_traced_value(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def run_on_traced_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What Dynamo would have recorded for this call."""
    from torch._dispatch.python import enable_python_dispatcher

    tensor = next((leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, Tensor)), None)
    if tensor is None:
        return function(*args, **kwargs)
    with tensor.fake_mode, enable_python_dispatcher(), torch.no_grad():  # type: ignore[attr-defined]
        return function(*args, **kwargs)


def is_erased(node: fx.Node) -> bool:
    return node._erased


def mutates_arguments(operator: Any) -> bool:
    """For ``torch.ops.x.y`` or one of its overloads."""
    schemas = (
        operator._schemas.values()
        if isinstance(operator, torch._ops.OpOverloadPacket)
        else [operator._schema]
    )
    return any(schema.is_mutable for schema in schemas)


def may_have_been_written(traced: object) -> bool:
    return isinstance(traced, Tensor) and (traced.is_inference() or traced._version > 0)


def is_traced_checkpoint(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def checkpoint_options(body: fx.GraphModule) -> dict[str, Any]:
    """The argument of ``checkpoint`` that Dynamo keeps out of the graph."""
    return (
        {"context_fn": body.meta["_checkpoint_context_fn"]} if "_checkpoint_context_fn" in body.meta else {}
    )


def ends_in_a_cut(graph_module: Any) -> bool:
    return bool(graph_module.compile_subgraph_reason.graph_break)


# Dynamo itself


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


set_frame_callback = _find("_C._dynamo.eval_frame.set_eval_frame")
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
        "record_runtime_overhead": False,
    }
    frame, cache_entry, frame_state = offer
    with convert_frame.compile_lock, ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        _hide_from_dispatch_modes(stack)
        stack.enter_context(config.patch({key: on for key, on in settings.items() if hasattr(config, key)}))
        _add_cuts(stack, is_cut)
        _leave_the_device_off(stack)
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


def accelerator() -> torch.device | None:
    """In torch 2.6, to ask whether one is available starts it, and to ask for it raises if there is none."""
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:
        return None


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
