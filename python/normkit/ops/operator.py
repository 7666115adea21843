"""The record that describes one operator, and the choice of the code that runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from normkit import aclnn
from normkit.backend import current_backend, npu_kernels_usable

Outputs = tuple[Tensor, ...]
Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class Derivative:
    """An operator's backward, made of other operators."""

    save: Callable[..., None]
    """``save(ctx, outputs, *args)`` keeps what the backward needs."""
    backward: Callable[..., Gradients]
    """``backward(ctx, *output_grads)`` gives one gradient for each tensor argument."""


@dataclass(frozen=True)
class Operator:
    """``torch.ops.normkit.<name>``. Each function gets all of the schema's arguments, by position."""

    name: str
    schema: str
    """Arguments and returns in the order of the CANN operator: tensors first, then attributes."""
    allocate: Callable[..., Outputs]
    """Validates the arguments and returns uninitialised contiguous outputs. Also the fake kernel."""
    reference: Callable[..., Sequence[Tensor | None]]
    """Differentiable plain PyTorch. Its results are unrounded, and None for an output of shape [0]."""
    cpu: Callable[..., None] | None = None
    """``cpu(outputs, *args)`` fills the outputs. Without it the cpu backend runs the reference."""
    derivative: Derivative | None = None
    """Without it, autograd differentiates the reference."""
    zero_if_empty: bool = True
    """Whether an empty first argument means that every output is zero, so that no kernel need run."""

    @cached_property
    def op_type(self) -> str:
        """The CANN operator's type: NkLayerNormV3 for layer_norm_v3."""
        return "Nk" + self.name.title().replace("_", "")

    @cached_property
    def overload(self) -> Any:
        """``torch.ops.normkit.<name>.default``."""
        return getattr(torch.ops.normkit, self.name).default

    @cached_property
    def input_count(self) -> int:
        """How many of the leading arguments are tensors, optional ones included."""
        return sum("Tensor" in str(argument.type) for argument in self.overload._schema.arguments)

    @cached_property
    def defaults(self) -> tuple[Any, ...]:
        """Each argument's default. The dispatcher drops trailing arguments that equal theirs."""
        return tuple(argument.default_value for argument in self.overload._schema.arguments)

    def run_reference(self, *args: Any) -> Outputs:
        """The reference, validated and rounded as the operator is, and visible to autograd."""
        return self._reference_like(self.allocate(*args), args)

    def run(self, *args: Any) -> Outputs:
        """Run on the backend that the tensors' device and the user's choice call for."""
        outputs = self.allocate(*args)
        if self.zero_if_empty and args[0].numel() == 0:
            return tuple(output.zero_() for output in outputs)
        inputs, attrs = args[: self.input_count], args[self.input_count :]
        backend = _backend_for((*inputs, *outputs))
        if backend == "cpu" and self.cpu is not None:
            self.cpu(outputs, *args)
        elif backend in ("npu", "sim"):
            launch = aclnn.run_on_npu if backend == "npu" else aclnn.run_on_sim
            launch(self.op_type, inputs, attrs, outputs)
        else:
            return self._reference_like(outputs, args)
        return outputs

    def _reference_like(self, outputs: Outputs, args: Sequence[Any]) -> Outputs:
        # The copy is the one rounding, and keeps a result from aliasing an input.
        return tuple(
            output
            if result is None
            else result.reshape(output.shape).to(output.dtype, copy=True).contiguous()
            for output, result in zip(outputs, self.reference(*args), strict=True)
        )


def _backend_for(tensors: Sequence[Any]) -> str:
    for tensor in tensors:
        if tensor is not None and tensor.dtype is torch.float64:
            return "reference"
    if tensors[0].is_cpu:
        return current_backend()
    return "npu" if tensors[0].device.type == "npu" and npu_kernels_usable() else "reference"
