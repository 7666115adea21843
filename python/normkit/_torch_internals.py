"""Every private or experimental name of PyTorch's that normkit uses.

Any of them may go in the next release. So none is touched at import but through `_find`, and the loss of one
fails only the feature that needs it, when it is used.
"""

from collections.abc import Callable
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])
Backend = Callable[..., Any]

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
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
    return any(getattr(module, table) for table in _HOOK_TABLES)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, "_global" + table) for table in _HOOK_TABLES)


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def without_storage(cls: type[Tensor], like: Tensor, dtype: torch.dtype) -> Any:
    """An instance of a tensor subclass that has a shape, a dtype and a device, but no data."""
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=like.device)


def surely_equal(left: int | torch.SymInt, right: int | torch.SymInt) -> bool:
    """Compares sizes without specialising a graph on the answer."""
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(left == right)


def traced_value(node: object) -> Any:
    """What Dynamo recorded as a node's result, or None."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def traced_tensor(node: object) -> Tensor | None:
    """The node's result if it is an ordinary tensor: no DTensor, other subclass or torch.func wrapper."""
    value = traced_value(node)
    return value if type(value) is torch._subclasses.FakeTensor else None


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
