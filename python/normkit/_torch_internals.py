"""The private or experimental names of PyTorch's that normkit uses, but for the virtual NPU's own.

Any of them may go in the next release. So none is touched at import but through `_find`, and the loss of one
fails only the feature that needs it, when it is used.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])
Backend = Callable[..., Any]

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
        return missing


below_autograd = _find("_C._AutoDispatchBelowAutograd")
map_instances = _find("utils._pytree.tree_map_only")
without_subclass_overrides = _find("_C.DisableTorchFunctionSubclass")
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
        return bool(condition)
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


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    tables = nn.modules.module
    return bool(
        tables._global_forward_hooks
        or tables._global_forward_pre_hooks
        or tables._global_backward_hooks
        or tables._global_backward_pre_hooks
    )


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def without_storage(cls: type[Tensor], like: Tensor, dtype: torch.dtype) -> Any:
    """An instance of a tensor subclass that has a shape, a dtype and a device, but no data."""
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=like.device)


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


def run_while_tracing(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def wrap_backend_of_current_graph(wrap: Callable[[Backend], Backend]) -> None:
    """Change the backend of the one graph that Dynamo is tracing now. Nothing global is touched."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph: Any = InstructionTranslator.current_tx().output
    graph.compiler_fn = wrap(graph.compiler_fn)


def find_backend(backend: str | Backend) -> Backend:
    """The backend that ``torch.compile(backend=...)`` would use."""
    import torch._dynamo

    return _inductor if backend == "inductor" else torch._dynamo.lookup_backend(backend)


def _inductor(graph: fx.GraphModule, inputs: Any, mode: str | None = None, options: Any = None) -> Any:
    import torch._inductor

    of_mode = torch._inductor.list_mode_options(mode) if mode else {}
    return torch._inductor.compile(graph, inputs, {**of_mode, **(options or {})})


def has_children(module: nn.Module) -> bool:
    return bool(module._modules)


def descendants(module: nn.Module) -> list[nn.Module]:
    """``module.modules()`` without the module itself, and several times as fast."""
    found = [module]
    for parent in found:
        if parent._modules:
            found += [child for child in parent._modules.values() if child is not None]
    return found[1:]


def tensor_names(module: nn.Module) -> list[str]:
    """Its own parameters and buffers, those that are None too."""
    return [*module._parameters, *module._buffers]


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


def pop_dispatch_modes() -> list[Any]:
    popped = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    if popped:
        _flag_dispatch_modes([])
    return popped


def push_dispatch_modes(popped: list[Any]) -> None:
    for mode in reversed(popped):
        torch._C._push_on_torch_dispatch_stack(mode)
    if popped:
        _flag_dispatch_modes(popped)


def _flag_dispatch_modes(modes: list[Any]) -> None:
    """An older Dynamo goes by these flags, and not by the stack."""
    flags = torch.utils._python_dispatch
    flags._is_in_non_infra_torch_dispatch_mode = not all(mode.is_infra_mode() for mode in modes)
    if hasattr(flags, "_is_in_any_mode_without_ignore_compile_internals"):
        flags._is_in_any_mode_without_ignore_compile_internals = not all(
            mode.ignore_compile_internals() for mode in modes
        )


@contextmanager
def only_fake_tensors() -> Iterator[None]:
    """New tensors have no data, and refuse to give an address. No dispatch mode outside sees them."""
    from torch._functorch import config

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = torch._subclasses.FakeTensorMode()
    with torch.utils._python_dispatch._disable_current_modes(), mode:
        yield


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


@run_while_tracing
def is_exporting() -> bool:
    """Called from code that Dynamo is tracing: whether that is for ``torch.export``."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().output.export)


def is_recompile_limit(error: Exception) -> bool:
    """The exception has been renamed twice."""
    return "LimitHit" in type(error).__name__ or "LimitExceeded" in type(error).__name__


def never_failing_to_compile(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A frame that Dynamo fails on runs as it is."""
    return torch._dynamo.config.patch(suppress_errors=True)(compiled)  # type: ignore[no-any-return]


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs the graphs that the function has already, and the function itself where none fits."""
    return torch._dynamo.run(function)  # type: ignore[no-any-return]
