"""Turns an Operator into a torch op with a fake kernel, autograd and torch.func support."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._torch_internals import hidden_from_dynamo as hidden_from_dynamo
from normkit._torch_internals import transforms_active as transforms_active
from normkit.aclnn.converters import attach_converter
from normkit.ops.operator import Derivative, Gradients, Operator, Outputs

_LIBRARY: Any = torch.library.Library("normkit", "DEF")  # type: ignore[no-untyped-call]


# The dispatch keys that may follow autograd, and those among them that are just the device.
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset
_DEVICE_KEYS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.PrivateUse1)
_ONLY_DEVICE_LEFT: dict[int, bool] = {}


def call(operator: Operator, *args: Any) -> Tensor:
    """The operator's first output, given all of its arguments. Public functions go through here."""
    outputs = operator.run_reference(*args) if transforms_active() else operator.overload(*args)
    first: Tensor = outputs if isinstance(outputs, Tensor) else outputs[0]
    return first


def register(operator: Operator) -> Operator:
    """Define ``torch.ops.normkit.<name>``."""
    _LIBRARY.define(operator.name + operator.schema, tags=(torch.Tag.pt2_compliant_tag,))
    defaults = operator.defaults

    def as_kernel(function: Callable[..., Outputs]) -> Callable[..., Tensor | Outputs]:
        @hidden_from_dynamo
        def kernel(*args: Any) -> Tensor | Outputs:
            outputs = function(*args, *defaults[len(args) :])
            return outputs if len(outputs) > 1 else outputs[0]

        return kernel

    _LIBRARY.impl(operator.name, as_kernel(operator.run), "CompositeExplicitAutograd")
    _LIBRARY.impl(operator.name, _autograd_kernel(operator), "Autograd", with_keyset=True)
    _LIBRARY.impl(operator.name, as_kernel(operator.run_reference), "FuncTorchBatchedDecomposition")
    torch.library.register_fake(operator.overload, as_kernel(operator.allocate), lib=_LIBRARY)
    attach_converter(operator.overload, operator.op_type)
    return operator


def _any_requires_grad(tensors: Sequence[Tensor | None]) -> bool:
    # torch._C has this too, but not in torch 2.7. A loop spares each call a generator.
    for tensor in tensors:  # noqa: SIM110
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def _only_device_left(keys: Any) -> bool:
    """Whether no mode or tensor subclass is waiting to see a call that has these dispatch keys."""
    bits = keys.raw_repr()
    if bits not in _ONLY_DEVICE_LEFT:
        _ONLY_DEVICE_LEFT[bits] = (keys & _AFTER_AUTOGRAD).highestPriorityTypeId() in _DEVICE_KEYS
    return _ONLY_DEVICE_LEFT[bits]


def _autograd_kernel(operator: Operator) -> Callable[..., Tensor | Outputs]:
    # torch.library.register_autograd would give silent zero tangents under forward-mode AD.
    derivative = operator.derivative or _derivative_of_reference(operator)
    overload, input_count, defaults = operator.overload, operator.input_count, operator.defaults
    save, differentiate = derivative.save, derivative.backward

    def below_autograd(*args: Any) -> Outputs:
        with torch._C._AutoDispatchBelowAutograd():
            outputs = overload(*args)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

    def forward(ctx: Any, *inputs_and_call: Any) -> Outputs:
        run, args = inputs_and_call[-1]
        outputs: Outputs = run(*args)
        ctx.set_materialize_grads(False)
        save(ctx, outputs, *args)
        return outputs

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (input_count + 1)
        return (*differentiate(ctx, *grads), None)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(operator.op_type, (torch.autograd.Function,), methods)
    # Function.apply only adds support for torch.func, whose wrappers never get this far.
    apply = super(torch.autograd.Function, function).apply

    @hidden_from_dynamo
    def kernel(keys: Any, *args: Any) -> Tensor | Outputs:
        args += defaults[len(args) :]
        inputs = args[:input_count]
        # With only the device left, a second dispatch would just cost time.
        run = operator.run if _only_device_left(keys) else below_autograd
        if transforms_active():
            outputs = operator.run_reference(*args)
        elif torch.is_grad_enabled() and _any_requires_grad(inputs):
            outputs = apply(*inputs, (run, args))
        else:
            outputs = run(*args)
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel


def _derivative_of_reference(operator: Operator) -> Derivative:
    def save(ctx: Any, outputs: Outputs, *args: Any) -> None:
        ctx.save_for_backward(*args[: operator.input_count])
        ctx.attrs = args[operator.input_count :]

    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        needed = ctx.needs_input_grad[: operator.input_count]
        with torch.enable_grad():
            # Fresh views: one input may be computed from another, and that path is not this node's.
            inputs = [t.view_as(t) if need else t for t, need in zip(ctx.saved_tensors, needed, strict=True)]
            outputs = operator.run_reference(*inputs, *ctx.attrs)
        used = [i for i, grad in enumerate(grads) if grad is not None and outputs[i].requires_grad]
        found = iter(
            torch.autograd.grad(
                [outputs[i] for i in used],
                [t for t, need in zip(inputs, needed, strict=True) if need],
                [grad for i, grad in enumerate(grads) if i in used and grad is not None],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return [next(found) if need else None for need in needed]

    return Derivative(save, backward)
