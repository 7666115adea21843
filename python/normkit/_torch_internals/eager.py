"""Autograd, the dispatcher and symbolic sizes, as a call of an operator meets them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from normkit._torch_internals import find

_Function = TypeVar("_Function", bound=Callable[..., Any])

_SUBCLASSES_THAT_TAKE_ANY_OPERATOR = ("DTensor", "AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor")

if TYPE_CHECKING:
    BatchNormBase = nn.modules.batchnorm._BatchNorm
else:
    BatchNormBase = nn.BatchNorm1d.__base__


below_autograd = find("_C._AutoDispatchBelowAutograd")
_functorch_active = find("_C._are_functorch_transforms_active")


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


def arguments_of(overload: Any) -> list[Any]:
    return list(overload._schema.arguments)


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


def is_followed() -> bool:
    """Whether ``torch.jit.trace``, torch.func or forward-mode AD is following the operators."""
    return bool(_is_jit_tracing() or transforms_active())


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change of the tensor, or of one that was detached from it."""
    return tensor._version


_is_jit_tracing = find("_C._is_tracing")
has_function_modes = find("_C._is_torch_function_mode_enabled")
without_function_modes = find("_C.DisableTorchFunction")
next_autograd_number = find("_C._autograd._get_sequence_nr")
_current_autograd_node = find("_C._current_autograd_node")
_top_saved_tensors_hooks = getattr(find("_C._autograd"), "_top_saved_tensors_default_hooks", None)


def current_autograd_number() -> int | None:
    """The number of the node whose backward this thread is in, if it is in one."""
    node = _current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def current_pack_hook() -> object:
    """What packs saved tensors now, as inside a checkpoint. Before torch 2.8 there is no telling."""
    hooks = _top_saved_tensors_hooks and _top_saved_tensors_hooks(False)
    return hooks and hooks[0]


def accelerator() -> torch.device | None:
    """In torch 2.6, to ask whether one is available starts it, and to ask for it raises if there is none."""
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:
        return None
