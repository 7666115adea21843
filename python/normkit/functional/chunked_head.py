"""The loss's two operators behind a linear head, a chunk of tokens at a time. The logits never exist whole.

The backward makes each chunk's logits again. A compiler sees both directions as opaque operators: it would
unroll the loops, find that the two products are the same, and keep the logits.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from normkit._torch_internals import transforms_active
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
        TOKEN_LOG_PROBS(logits, call.targets[tokens], *call.attributes)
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
    return TOKEN_LOG_PROBS(call.whole_logits(), call.targets, *call.attributes)


@_opaque_backward.register_fake
def _(per_token: Any, needed: Sequence[bool], *arguments: Any) -> tuple[Tensor, ...]:
    return _gradient_buffers(Call(*arguments), needed, arguments[1].dtype)


def _is_traced(hidden: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(hidden) not in (Tensor, torch.nn.Parameter)


def forward(call: Call) -> tuple[Tensor, ...]:
    """The five outputs of token_log_probs, for an autograd function to call."""
    return (_opaque_forward if _is_traced(call.data) else _forward)(*call)


def backward(call: Call, per_token: Sequence[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
    grads = (_opaque_backward if _is_traced(call.data) else _backward)(per_token, needed, *call)
    return [grad if need else None for grad, need in zip(grads, needed, strict=True)]


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> Any:
    *operands, maximum, total, moment = ctx.saved_tensors
    call, needed = Call(*operands, *ctx.options), ctx.needs_input_grad[:3]
    grads = [grad_log_probs, grad_entropy if call.with_entropy else None]
    moment = moment if call.with_entropy else None
    if not torch.is_grad_enabled():
        return *backward(call, [maximum, total, moment, *grads], needed), *[None] * 5
    # Fresh views: with tied embeddings hidden is computed from weight, and that path is not this node's.
    leaves = [t.view_as(t) if need else t for t, need in zip(operands, needed, strict=False)]
    with torch.autocast(call.data.device.type, enabled=False):
        results = TOKEN_LOG_PROBS(
            call._replace(data=leaves[0], weight=leaves[1], bias=leaves[2]).whole_logits(),
            call.targets,
            *call.attributes,
        )
    grads = [torch.zeros_like(r) if g is None else g for r, g in zip(results, grads, strict=False)]
    used = 1 + call.with_entropy
    found = iter(
        torch.autograd.grad(results[:used], list(compress(leaves, needed)), grads[:used], create_graph=True)
    )
    return *(next(found) if need else None for need in needed), *[None] * 5


class _Eager(torch.autograd.Function):
    """Leaves the products in sight of profilers and dispatch modes."""

    forward = staticmethod(_forward)
    setup_context = staticmethod(_keep)
    backward = staticmethod(_differentiate)


_opaque_forward.register_autograd(_differentiate, setup_context=_keep)


def run(call: Call) -> Any:
    """The same outputs, with autograd."""
    if transforms_active():
        return TOKEN_LOG_PROBS(call.whole_logits(), call.targets, *call.attributes)
    return (_opaque_forward if _is_traced(call.data) else _Eager.apply)(*call)  # type: ignore[no-untyped-call]
