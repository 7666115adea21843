"""Turns an Operator into a torch op with a fake kernel, autograd and torch.func support."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from normkit._torch_internals import below_autograd, hidden_from_dynamo, transforms_active
from normkit.aclnn.converters import attach_converter
from normkit.ops.operator import Derivative, Operator, Outputs, Results

_LIBRARY: Any = torch.library.Library("normkit", "DEF")  # type: ignore[no-untyped-call]


def register(operator: Operator) -> Operator:
    """Define ``torch.ops.normkit.<name>``."""
    _LIBRARY.define(operator.name + operator.schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(operator.name, _as_kernel(operator.run), "CompositeExplicitAutograd")
    _LIBRARY.impl(operator.name, _as_kernel(_with_autograd(operator)), "Autograd")
    _LIBRARY.impl(operator.name, _as_kernel(operator.run_reference), "FuncTorchBatchedDecomposition")
    torch.library.register_fake(operator.overload, _as_kernel(operator.allocate), lib=_LIBRARY)
    attach_converter(operator.overload, operator.op_type)
    return operator


def _as_kernel(function: Callable[..., Outputs]) -> Callable[..., Tensor | Outputs]:
    @hidden_from_dynamo
    def kernel(*args: Any) -> Tensor | Outputs:
        outputs = function(*args)
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel


def _needs_grad(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _with_autograd(operator: Operator) -> Callable[..., Outputs]:
    # torch.library.register_autograd would give silent zero tangents under forward-mode AD.
    derivative = operator.derivative or _derivative_of_reference(operator)

    def without_autograd(*call: Any) -> Outputs:
        with below_autograd():
            return operator(*call)

    def forward(ctx: Any, *call: Any) -> Outputs:
        outputs = without_autograd(*call)
        ctx.set_materialize_grads(False)
        derivative.save(ctx, operator.arguments(*call), outputs)
        return outputs

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = derivative.backward(ctx, *grads) if any(grad is not None for grad in grads) else ()
        needed = [grad if need else None for grad, need in zip(found, ctx.needs_input_grad, strict=False)]
        return (*needed, *[None] * (len(operator.types) - len(needed)))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(operator.op_type, (torch.autograd.Function,), methods)

    def run(*args: Any) -> Outputs:
        call = operator.arguments(*args)
        if transforms_active() or _needs_grad(getattr(call, name) for name in derivative.lacks):
            return operator.run_reference(*call)
        apply = function.apply if _needs_grad(call[: operator.input_count]) else without_autograd
        return apply(*call)

    return run


def _derivative_of_reference(operator: Operator) -> Derivative:
    def save(ctx: Any, call: Any, outputs: Outputs) -> None:
        ctx.save_for_backward(*call[: operator.input_count])
        ctx.attrs = call[operator.input_count :]

    def backward(ctx: Any, *grads: Tensor | None) -> Results:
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
