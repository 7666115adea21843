"""The loss's two operators behind a linear head, a chunk of tokens at a time. The logits never exist whole.

The backward makes each chunk's logits again. A compiler sees both directions as opaque operators: it would
unroll the loops, find that the two products are the same, and keep the logits.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from normkit._torch_internals.eager import transforms_active
from normkit.ops.checks import check_storage, compute_dtype
from normkit.ops.loss import TOKEN_LOG_PROBS, TOKEN_LOG_PROBS_GRAD

CHUNK_TOKENS = 512
# The weight's gradient is added up this many classes at a time, which keeps the addends small.
_BLOCK_CLASSES = 16384


class Call(NamedTuple):
    """The arguments of the loss."""

    data: Tensor
    """The hidden states, which this module takes as ``[tokens, H]``. Without a weight, the logits."""
    weight: Any
    bias: Tensor | None
    targets: Tensor
    dtype: torch.dtype
    """That of the products."""
    temperature: float
    ignore_index: int
    with_entropy: bool

    @property
    def attributes(self) -> tuple[float, int, bool]:
        return self.temperature, self.ignore_index, self.with_entropy

    def whole_logits(self) -> Tensor:
        """For what chunks cannot do: torch.func, forward AD and second derivatives."""
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return functional.linear(self.data.to(self.dtype), self.weight.to(self.dtype), bias)


def _chunks(call: Call, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's tokens, hidden states and logits. The next chunk overwrites the logits."""
    logits = weight.new_empty(CHUNK_TOKENS, len(weight))
    bias = None if call.bias is None else call.bias.to(call.dtype)
    for first in range(0, max(len(call.data), 1), CHUNK_TOKENS):
        tokens = slice(first, first + CHUNK_TOKENS)
        rows = call.data[tokens].to(call.dtype)
        # A library picks its order of summing by the product's shape, so that must not follow the batch.
        padded = functional.pad(rows, (0, 0, 0, CHUNK_TOKENS - len(rows))).contiguous()
        # With `out`, autocast leaves a product alone, so the backward gets the same logits wherever it runs.
        if bias is None:
            torch.mm(padded, weight.T, out=logits)
        else:
            torch.addmm(bias, padded, weight.T, out=logits)
        yield tokens, rows, logits[: len(rows)]


def _product(first: Tensor, second: Tensor) -> Tensor:
    return torch.mm(first, second, out=first.new_empty(len(first), second.size(1)))


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    parts = [
        TOKEN_LOG_PROBS.dispatch(logits, call.targets[tokens], *call.attributes)
        for tokens, _, logits in _chunks(call, call.weight.to(call.dtype))
    ]
    return tuple(torch.cat(output) for output in zip(*parts, strict=True))


def _gradient_buffers(call: Call, needed: Sequence[bool], of_weight: torch.dtype) -> tuple[Tensor, ...]:
    shapes = call.data.shape, call.weight.shape, call.weight.shape[:1]
    kinds = zip(shapes, (call.data.dtype, of_weight, compute_dtype([call.dtype])), needed, strict=True)
    return tuple(call.data.new_zeros(shape if need else 0, dtype=dtype) for shape, dtype, need in kinds)


def _backward(
    per_token: Sequence[Tensor | None], needed: Sequence[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    """``per_token`` is what follows the targets in token_log_probs_grad. An unneeded gradient is [0]."""
    call = Call(*arguments)
    check_storage(hidden=call.data, weight=call.weight, bias=call.bias)
    weight, exact = call.weight.to(call.dtype), compute_dtype([call.dtype])
    grad_hidden, grad_weight, grad_bias = _gradient_buffers(call, needed, exact)
    for tokens, rows, logits in _chunks(call, weight):
        numbers = [None if each is None else each[tokens] for each in (call.targets, *per_token)]
        (grad,) = TOKEN_LOG_PROBS_GRAD(logits, *numbers, call.temperature, call.ignore_index)
        if needed[0]:
            grad_hidden[tokens] = _product(grad, weight)
        for first in range(0, len(weight), _BLOCK_CLASSES):
            classes = slice(first, first + _BLOCK_CLASSES)
            if needed[1]:
                grad_weight[classes].add_(_product(grad[:, classes].T, rows))
            if needed[2]:
                grad_bias[classes].add_(grad[:, classes].sum(0, dtype=exact))
        del grad  # before the next one is made
    return grad_hidden, grad_weight.to(call.weight.dtype), grad_bias


_CALL = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, ScalarType dtype, float temperature, "
    "int ignore_index, bool with_entropy"
)
_opaque_forward = torch.library.custom_op(
    "normkit_chunks::linear_log_probs",
    _forward,
    mutates_args=(),
    schema=f"({_CALL}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
_opaque_backward = torch.library.custom_op(
    "normkit_chunks::linear_log_probs_grad",
    _backward,
    mutates_args=(),
    schema=f"(Tensor?[] per_token, bool[] needed, {_CALL}) -> (Tensor, Tensor, Tensor)",
)


@_opaque_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    return TOKEN_LOG_PROBS.dispatch(call.whole_logits(), call.targets, *call.attributes)


@_opaque_backward.register_fake
def _(per_token: Any, needed: Sequence[bool], *arguments: Any) -> tuple[Tensor, ...]:
    return _gradient_buffers(Call(*arguments), needed, arguments[1].dtype)


def _is_traced(hidden: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(hidden) not in (Tensor, torch.nn.Parameter)


def forward(call: Call) -> Any:
    """The five outputs of token_log_probs, for an autograd function that uses the next two as well."""
    if call.weight is None:
        return TOKEN_LOG_PROBS.dispatch(call.data, call.targets, *call.attributes)
    return (_opaque_forward if _is_traced(call.data) else _forward)(*call)


def keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[4:]


def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> Any:
    *operands, maximum, total, moment = ctx.saved_tensors
    call, needed = Call(*operands, *ctx.options), ctx.needs_input_grad[:3]
    logits = call.data if call.weight is None else None
    if torch.is_grad_enabled():
        # A second derivative must see how the logits and their statistics come about.
        with torch.autocast(call.data.device.type, enabled=False):
            logits = call.whole_logits()
        maximum, total, moment = TOKEN_LOG_PROBS.run_reference(logits, call.targets, *call.attributes)[2:]
    moment, grad_entropy = (moment, grad_entropy) if call.with_entropy else (None, None)
    per_token = [maximum, total, moment, grad_log_probs, grad_entropy]
    if logits is None:
        grads = (_opaque_backward if _is_traced(call.data) else _backward)(per_token, needed, *call)
    else:
        (grad,) = TOKEN_LOG_PROBS_GRAD(logits, call.targets, *per_token, call.temperature, call.ignore_index)
        grads = (grad, None, None)
        if call.weight is not None:
            grads = (grad @ call.weight.to(call.dtype), grad.T @ call.data.to(call.dtype), grad.sum(0))
    return *(grad if need else None for grad, need in zip(grads, needed, strict=True)), *[None] * 5


class _Eager(torch.autograd.Function):
    """Leaves the products in sight of profilers and dispatch modes."""

    forward = staticmethod(_forward)
    setup_context = staticmethod(keep)
    backward = staticmethod(backward)


_opaque_forward.register_autograd(backward, setup_context=keep)


def run(call: Call) -> Any:
    """The five outputs of token_log_probs, with autograd."""
    if call.weight is None or transforms_active():
        logits = call.data if call.weight is None else call.whole_logits()
        # Dynamo 2.6 cannot read a property of a named tuple.
        return TOKEN_LOG_PROBS(logits, call.targets, call.temperature, call.ignore_index, call.with_entropy)
    return (_opaque_forward if _is_traced(call.data) else _Eager.apply)(*call)  # type: ignore[no-untyped-call]
