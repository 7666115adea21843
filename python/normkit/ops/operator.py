"""Makes a torch op of a declaration, and chooses the code that runs a call."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkit import native
from normkit._torch_internals.eager import hidden_from_dynamo
from normkit.aclnn.converters import attach_converter
from normkit.backend import backend_for, launcher_of
from normkit.declarations.form import Declaration
from normkit.native import SHORTCUTS
from normkit.ops import checks, inference
from normkit.ops.autograd import autograd_kernel

Outputs = tuple[Tensor, ...]
Results = Sequence[Tensor | None]

BY_NAME: dict[str, "Operator"] = {}

_LIBRARY: Any = torch.library.Library("normkit", "DEF")  # type: ignore[no-untyped-call]


class Operator:
    """Defines ``torch.ops.normkit.<name>``, with a fake kernel, autograd and torch.func support.

    Args:
        reference: The maths, in differentiable plain PyTorch. It gets a named tuple of the arguments, and
            gives unrounded results, with None for an output of shape [0].
        zero_if_empty: An empty first argument means that every output is zero, so that no kernel need run.
    """

    def __init__(
        self,
        declaration: Declaration,
        reference: Callable[[Any], Results],
        zero_if_empty: bool = True,
    ) -> None:
        self.declaration, self.reference = declaration, reference
        self.name, self.op_type, self.zero_if_empty = declaration.name, declaration.op_type, zero_if_empty
        self.input_count = len(declaration.inputs)
        self.results = tuple(output.name for output in declaration.outputs)
        self.names = (*(each.name for each in declaration.inputs), *(a.name for a in declaration.attributes))
        self.paddings = tuple(each.padded_at for each in declaration.inputs)
        # The dispatcher drops trailing arguments that equal their defaults.
        self.defaults = (None,) * self.input_count + tuple(each.default for each in declaration.attributes)
        self.arguments: Any = namedtuple(self.op_type, self.names, defaults=self.defaults)  # type: ignore[misc]

        _LIBRARY.define(self.name + declaration.schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload: Any = getattr(torch.ops.normkit, self.name).default
        _LIBRARY.impl(self.name, _as_kernel(self.run), "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, _as_kernel(autograd_kernel(self, BY_NAME)), "Autograd")
        _LIBRARY.impl(self.name, _as_kernel(self.run_reference), "FuncTorchBatchedDecomposition")
        torch.library.register_fake(self.overload, _as_kernel(self.allocate), lib=_LIBRARY)
        attach_converter(self.overload, self.op_type)
        BY_NAME[self.name] = self

    def __call__(self, *args: Any) -> Outputs:
        """The cheapest way to the results. One of shape [0] may be None."""
        if is_dynamo_compiling():
            return self.dispatch(*args)
        return SHORTCUTS.operators[self.name](False, *args, *self.defaults[len(args) :]) or self.dispatch(
            *args
        )

    def dispatch(self, *args: Any) -> Outputs:
        """All of the results, through PyTorch's dispatcher."""
        outputs = self.overload(*args)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

    def allocate(self, *args: Any) -> Outputs:
        """Checks the arguments and returns uninitialised outputs. Also the fake kernel."""
        call = self.arguments(*args)
        checks.check_places(dict(zip(self.names, call[: self.input_count], strict=False)))
        specs = _infer(self, inference.describe(self.names, call))
        # torch_npu's empty_like keeps a private format, which no kernel here can write.
        return tuple([call[0].new_empty(shape, dtype=dtype) for shape, dtype in specs])

    def run_reference(self, *args: Any) -> Outputs:
        """The reference, validated and rounded as the operator is, and visible to autograd."""
        call = self.arguments(*args)
        return self._reference_like(self._allocate_to_run(call), call)

    def run(self, *args: Any) -> Outputs:
        """Run on the backend that the tensors' device and the user's choice call for."""
        call = self.arguments(*args)
        outputs = self._allocate_to_run(call)
        if self.zero_if_empty and call[0].numel() == 0:
            return tuple(output.zero_() for output in outputs)
        inputs, attrs = call[: self.input_count], call[self.input_count :]
        is_double = checks.compute_dtype((*inputs, *outputs)) is torch.float64
        backend = "reference" if is_double else backend_for(call[0].device)
        if backend in ("npu", "sim") or (backend == "cpu" and self.declaration.cpu_kernel):
            if backend != "sim":
                native.load(backend)
            launcher_of(backend)(self.op_type, inputs, attrs, outputs)
        else:
            return self._reference_like(outputs, call)
        return outputs

    def _allocate_to_run(self, call: Any) -> Outputs:
        outputs = self.allocate(*call)
        checks.check_storage(**dict(zip(self.names, call[: self.input_count], strict=False)))
        return outputs

    def _reference_like(self, outputs: Outputs, call: Any) -> Outputs:
        # The copy is the one rounding, and keeps a result from aliasing an input.
        return tuple(
            output
            if result is None
            else result.reshape(output.shape).to(output.dtype, copy=True).contiguous()
            for output, result in zip(outputs, self.reference(call), strict=True)
        )


@inference.remembered
def _infer(operator: Operator, described: tuple[Any, ...]) -> list[tuple[Any, torch.dtype]]:
    return inference.infer(operator.declaration, dict(zip(operator.names, described, strict=True)))


def _as_kernel(function: Callable[..., Outputs]) -> Callable[..., Tensor | Outputs]:
    @hidden_from_dynamo
    def kernel(*args: Any) -> Tensor | Outputs:
        outputs = function(*args)
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel
