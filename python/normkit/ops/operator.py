"""The record that describes one operator, and the choice of the code that runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkit import aclnn, cpu, native
from normkit._torch_internals import transforms_active
from normkit.backend import current_backend, npu_kernels_usable
from normkit.ops import checks

Outputs = tuple[Tensor, ...]
Results = Sequence[Tensor | None]

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype | None: "ScalarType?",
    Sequence[int]: "int[]",
    Sequence[bool]: "bool[]",
    **{kind: kind.__name__ for kind in (float, int, bool, str)},
}


@dataclass(frozen=True)
class Derivative:
    """An operator's backward, made of other operators."""

    save: Callable[[Any, Any, Outputs], None]
    """``save(ctx, call, outputs)`` keeps what the backward needs."""
    backward: Callable[..., Results]
    """``backward(ctx, *output_grads)`` gives the tensor arguments' gradients. Unneeded ones are dropped."""
    lacks: tuple[str, ...] = ()
    """Arguments whose gradient it cannot give. If one needs it, the whole call takes the reference."""


@dataclass(frozen=True)
class Operator:
    """``torch.ops.normkit.<name>``, which mirrors the CANN operator ``Nk<Name>``."""

    name: str
    arguments: Any
    """A NamedTuple class with the operator's tensors and then its attributes, from which the schema is made.
    An instance is one call, and has two methods:

    - ``allocate()`` checks how the arguments fit together, and returns uninitialised contiguous outputs.
    - ``reference()`` is differentiable plain PyTorch. Its results are unrounded, and None for an output of
      shape [0].
    """
    results: tuple[str, ...]
    derivative: Derivative | None = None
    """Without it, autograd differentiates the reference."""
    cpu: Callable[[Any, Outputs], object] | None = None
    """``cpu(call, outputs)`` fills the outputs with PyTorch's own kernels, where op_cpu/ has none."""
    counts: tuple[str, ...] = ()
    """The tensors that hold integers."""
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
    def types(self) -> dict[str, str]:
        """Each argument's type in the schema, by name."""
        return {name: _SCHEMA_TYPES[kind] for name, kind in self.arguments.__annotations__.items()}

    @cached_property
    def input_count(self) -> int:
        """How many of the leading arguments are tensors, optional ones included."""
        return sum(kind.startswith("Tensor") for kind in self.types.values())

    @cached_property
    def defaults(self) -> tuple[Any, ...]:
        """Each argument's default. The dispatcher drops trailing arguments that equal theirs."""
        return tuple(map(self.arguments._field_defaults.get, self.types))

    @cached_property
    def schema(self) -> str:
        def declare(name: str, default: Any) -> str:
            text = repr(list(default) if isinstance(default, tuple) else default)
            return f"{self.types[name]} {name}" + f"={text}" * (name in self.arguments._field_defaults)

        arguments = ", ".join(map(declare, self.types, self.defaults))
        return f"({arguments}) -> ({', '.join(f'Tensor {name}' for name in self.results)})"

    def __call__(self, *args: Any, **kwargs: Any) -> Outputs:
        """All of the results. Public functions and backward formulas go through here."""
        if transforms_active():
            return self.run_reference(*self.arguments(*args, **kwargs))
        if not (kwargs or is_dynamo_compiling()) and (shortcut := native.SHORTCUTS.operators.get(self.name)):
            results: Outputs | None = shortcut(*args, *self.defaults[len(args) :])
            if results is not None:
                return results
        outputs = self.overload(*args, **kwargs)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

    def allocate(self, *args: Any) -> Outputs:
        """Checks the arguments and returns uninitialised outputs. Also the fake kernel."""
        call = self.arguments(*args)
        floats = {}
        for (name, kind), value in zip(self.types.items(), call, strict=True):
            if kind in ("Tensor", "Tensor?") and name not in self.counts:
                floats[name] = value
            elif kind == "ScalarType?" and value is not None:
                checks.check_float_dtype(name, value)
            elif name in ("epsilon", "eps"):
                checks.check_epsilon(name, value)
            elif name == "output_mask" and len(value) != len(self.results):
                raise ValueError(f"output_mask must have {len(self.results)} entries, got {len(value)}")
        checks.check_floats(**floats)
        outputs: Outputs = call.allocate()
        return outputs

    def run_reference(self, *args: Any) -> Outputs:
        """The reference, validated and rounded as the operator is, and visible to autograd."""
        call = self.arguments(*args)
        return _reference_like(self._allocate_to_run(call), call)

    def run(self, *args: Any) -> Outputs:
        """Run on the backend that the tensors' device and the user's choice call for."""
        call = self.arguments(*args)
        outputs = self._allocate_to_run(call)
        if self.zero_if_empty and call[0].numel() == 0:
            return tuple(output.zero_() for output in outputs)
        inputs, attrs = call[: self.input_count], call[self.input_count :]
        backend = _backend_for((*inputs, *outputs))
        if backend in ("npu", "sim"):
            if backend == "npu":
                native.load("npu")
            launch = aclnn.run_on_npu if backend == "npu" else aclnn.run_on_sim
            launch(self.op_type, inputs, attrs, outputs)
        elif backend == "cpu" and cpu.has_kernel(self.op_type):
            native.load("cpu")
            cpu.run(self.op_type, inputs, attrs, outputs)
        elif backend == "cpu" and self.cpu is not None:
            self.cpu(call, outputs)
        else:
            return _reference_like(outputs, call)
        return outputs

    def _allocate_to_run(self, call: Any) -> Outputs:
        outputs = self.allocate(*call)
        named = zip(self.types, call, strict=True)
        checks.check_storage(**{name: value for name, value in named if isinstance(value, Tensor)})
        return outputs


def _reference_like(outputs: Outputs, call: Any) -> Outputs:
    # The copy is the one rounding, and keeps a result from aliasing an input.
    return tuple(
        output if result is None else result.reshape(output.shape).to(output.dtype, copy=True).contiguous()
        for output, result in zip(outputs, call.reference(), strict=True)
    )


def _backend_for(tensors: Sequence[Any]) -> str:
    if checks.compute_dtype(tensors) is torch.float64:
        return "reference"
    if tensors[0].is_cpu:
        return current_backend()
    return "npu" if tensors[0].device.type == "npu" and npu_kernels_usable() else "reference"
