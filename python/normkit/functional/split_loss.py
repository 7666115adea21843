"""The loss on DTensors. Each rank scores its own tokens against its own part of the vocabulary."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from normkit.functional import chunked_head
from normkit.functional.chunked_head import Call

# A rank's own targets: the others are indices into its part.
_IGNORED, _ELSEWHERE, _NOWHERE = -1, -2, -3


def _merged(outputs: Sequence[Tensor], call: Call, mesh: Any, parts: Any) -> tuple[Tensor, ...]:
    """The outputs for the whole vocabulary, from one all-gather of four or five numbers for each token."""
    log_probs, entropy, maximum, total, moment = outputs
    targets, temperature, with_entropy = call.targets, call.temperature, call.with_entropy
    # A total of 0 is that of a part which is empty, or all -inf.
    maximum = maximum.masked_fill(total == 0, torch.finfo(maximum.dtype).min)
    at_target = (log_probs + total.log()).masked_fill(total == 0, -math.inf).masked_fill(targets < 0, 0)
    own = torch.stack([maximum, total, at_target, (targets >= 0).to(total.dtype), *[moment] * with_entropy])
    maxima, totals, at_targets, holds, *moments = (
        DTensor.from_local(own[None], mesh, parts).full_tensor().unbind(1)
    )
    maximum = maxima.amax(0)
    gaps = (maxima - maximum) / temperature
    factors = gaps.exp()
    total = (totals * factors).sum(0).masked_fill(targets == _NOWHERE, math.nan)
    log_probs = (at_targets + gaps.masked_fill(holds == 0, 0)).sum(0) - total.log()
    if with_entropy:
        moment = (factors * (moments[0] + gaps.masked_fill(factors == 0, 0) * totals)).sum(0)
        entropy = (total.log() - moment / total).masked_fill(targets == _IGNORED, 0)
    return log_probs.masked_fill(targets == _IGNORED, 0), entropy, maximum, total, moment


class _SplitVocabulary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, weight: Any, bias: Any, call: Call, mesh: Any, parts: Any) -> Any:
        # Any class will do for a target that lies elsewhere: only the statistics are used.
        stand_ins = call.targets.masked_fill(call.targets < _IGNORED, 0)
        outputs = _merged(
            chunked_head.forward(Call(data, weight, bias, stand_ins, *call[4:])), call, mesh, parts
        )
        chunked_head.keep(ctx, (data, weight, bias, *call[3:]), outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("the loss has no second derivative across a split vocabulary")
        return chunked_head.backward(ctx, *grads)[:6]


class Layout:
    """How one call lies on the mesh. A mesh dimension splits the vocabulary, the tokens, or nothing."""

    def __init__(self, data: Any, weight: Any, targets: Tensor) -> None:
        self._mesh, self._shape, self._last = data.device_mesh, targets.shape, data.dim() - 1
        owner, axis = (data, self._last) if weight is None else (weight, 0)
        self._classes = owner.size(axis)
        self._by_class = [type(lies) is Shard and lies.dim == axis for lies in owner.placements]
        self._tokens = [
            lies if not by_class and getattr(lies, "dim", self._last) < self._last else Replicate()
            for lies, by_class in zip(data.placements, self._by_class, strict=True)
        ]
        self._whole = [Replicate()] * self._mesh.ndim
        self.splits_vocabulary = any(self._by_class)

    def _placements(self, by_class: Placement, others: Sequence[Placement]) -> list[Placement]:
        return [by_class if splits else lies for splits, lies in zip(self._by_class, others, strict=True)]

    def _part(self, tensor: Any, lies: Sequence[Placement], gradient_lies: Any = None) -> Any:
        if tensor.device_mesh != self._mesh:
            raise ValueError(f"the tensors must share one mesh, got {self._mesh} and {tensor.device_mesh}")
        # Even a redistribution that moves nothing would add up a partial gradient.
        tensor = tensor if tuple(lies) == tensor.placements else tensor.redistribute(self._mesh, lies)
        return tensor.to_local(grad_placements=gradient_lies)

    def local(self, call: Call) -> Call:
        """This rank's parts. Targets that are no DTensor count as replicated."""
        data, weight, bias, targets = call[:4]
        if not isinstance(targets, DTensor):
            targets = DTensor.from_local(targets, self._mesh, self._whole)
        if weight is None:
            data = self._part(data, self._placements(Shard(self._last), self._tokens))
        else:
            data = self._part(data, self._tokens, self._placements(Partial(), self._tokens))
            summed = [lies if lies.is_replicate() else Partial() for lies in self._tokens]
            head = self._placements(Shard(0), self._whole), self._placements(Shard(0), summed)
            weight, bias = self._part(weight, *head), None if bias is None else self._part(bias, *head)
        return Call(data, weight, bias, self._part(targets, self._tokens), *call[4:])

    def score(self, call: Call) -> Any:
        """The log-probabilities and entropies of this rank's tokens, where the vocabulary is split."""
        first, size = 0, self._classes
        for mesh_dim, by_class in enumerate(self._by_class):
            if by_class:
                step = -(-size // self._mesh.size(mesh_dim))
                skipped = min(step * self._mesh.get_local_rank(mesh_dim), size)
                first, size = first + skipped, min(step, size - skipped)
        targets = call.targets
        own = (targets - first).masked_fill((targets < first) | (targets >= first + size), _ELSEWHERE)
        own = own.masked_fill((targets < 0) | (targets >= self._classes), _NOWHERE)
        own = own.masked_fill(targets == call.ignore_index, _IGNORED)
        call = Call(
            call.data, call.weight, call.bias, own, call.dtype, call.temperature, _IGNORED, call.with_entropy
        )
        return _SplitVocabulary.apply(*call[:3], call, self._mesh, self._placements(Shard(0), self._whole))  # type: ignore[no-untyped-call]

    def whole(self, result: Tensor) -> Tensor:
        strides = tuple(math.prod(self._shape[axis + 1 :]) for axis in range(len(self._shape)))
        return DTensor.from_local(result, self._mesh, self._tokens, shape=self._shape, stride=strides)
