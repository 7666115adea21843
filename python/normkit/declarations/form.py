"""What a declaration is made of.

Its rules are Python expressions in strings, over the names of the operator's arguments. An absent tensor is
None there. The functions that they call stand in ops/rules.py, and again in op_graph/rules.h for C++.
Those for views stand in aclnn/views.py.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple


class Dtype(NamedTuple):
    """The first of the first three that has a value. If none has, an input may have any float dtype."""

    attribute: str | None = None
    like: tuple[str, ...] = ()
    fixed: str | None = None
    also: str | None = None
    """A second dtype that an input may have."""
    widened_by: str | None = None
    """A bool attribute that turns an output's float16 into float32."""


ANY_FLOAT = Dtype()
FLOAT32 = Dtype(fixed="float32")  # or float64, on the way to the reference
INDEX = Dtype(fixed="int64", also="int32")


def dtype_of(*inputs: str, also: str | None = None) -> Dtype:
    return Dtype(like=inputs, also=also)


class Input(NamedTuple):
    name: str
    shape: str
    """The shape that it must have, such as ``width(x)``. A rule that names the input itself first, such as
    ``shares_rows(scale, x)``, checks it instead."""
    dtype: Dtype = ANY_FLOAT
    optional: bool = False
    view: str | None = None
    """When the kernel reads it in place though it is strided. Otherwise CANN copies it."""
    source: str | None = None
    """What a refusal says that the shape must match, if that is not the rule's first argument."""
    padded_at: int | None = None
    """Where a public function adds the axes that it lacks: 0, or -2 for ``[H]`` and ``[B..., H]``."""

    @property
    def is_checked_by_rule(self) -> bool:
        return words(self.shape)[1] == self.name

    @property
    def must_match(self) -> str:
        return self.source or words(self.shape)[1]


class Output(NamedTuple):
    name: str
    shape: str
    dtype: Dtype
    when: str = "True"
    """Otherwise it is [0]."""
    optional: bool = False
    """A C caller may give it no memory. These come last."""


def gradient_of(name: str, optional: bool = False) -> Output:
    return Output(
        f"pd_{name}", f"like({name})", dtype_of(name), f"{name} is not None" if optional else "True", optional
    )


class Attribute(NamedTuple):
    """The default gives the type: None stands for a float dtype, and a tuple for a list."""

    name: str
    default: Any
    choices: tuple[str, ...] = ()
    bound: str | None = None
    """What a float must be: "finite", "finite and not negative" or "finite and positive"."""
    cann_name: str | None = None

    @property
    def type(self) -> str:
        """As in a torch schema."""
        if isinstance(self.default, tuple):
            return "bool[]" if self.name == "output_mask" else "int[]"
        return "ScalarType?" if self.default is None else type(self.default).__name__


def epsilon(default: float, name: str = "epsilon") -> Attribute:
    return Attribute(name, default, bound="finite and not negative")


def choice(name: str, *choices: str) -> Attribute:
    return Attribute(name, choices[0], choices)


def output_mask(outputs: int) -> Attribute:
    """An output that it turns off is [0]. The backward sets it to the gradients that are needed."""
    return Attribute("output_mask", (True,) * outputs)


class Condition(NamedTuple):
    """Arguments that must be left out, or given, under a condition."""

    when: str
    words: str
    """The same for a refusal: "gate must be None <words>"."""
    absent: tuple[str, ...] = ()
    given: tuple[str, ...] = ()


class Backward(NamedTuple):
    """One call of a gradient operator. The forward keeps just the tensors that are passed to it.

    Besides the forward's arguments and outputs, its rules know ``grad_of(output)``, ``came(output)`` for
    whether that gradient exists, ``needs(input)``, and ``widened(input)`` for a cast to float32.
    """

    operator: "Declaration"
    keeps: tuple[str, ...]
    """Its arguments that are the forward's of the same name."""
    passes: Mapping[str, str]
    """Its other arguments. The rest take their defaults."""
    gives: Mapping[str, str]
    """Each input's gradient: one of its outputs, or a gradient that came. If an input that is not listed
    needs one, the whole call takes the reference."""
    when: str = "True"

    @property
    def arguments(self) -> dict[str, str]:
        return {name: name for name in self.keeps} | dict(self.passes)


class RowKernel(NamedTuple):
    """How the operator runs on the row kernel, from which its Ascend C entry is generated."""

    keys: tuple[int, ...]
    """The tiling keys to compile. Each is a set of steps: see op_kernel/row_norm/row_norm_tiling.h."""
    roles: Mapping[str, tuple[str, ...]] = {}
    """Those of the operands whose name is not their role. rstd is the spread, and pd_x is grad_x."""
    repeats_parameters: bool = False


class Declaration(NamedTuple):
    """``torch.ops.normkit.<name>`` and the CANN operator ``Nk<Name>``."""

    name: str
    doc: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    attributes: tuple[Attribute, ...] = ()
    checks: tuple[str, ...] = ()
    """Rules that belong to no one input."""
    conditions: tuple[Condition, ...] = ()
    backward: tuple[Backward, ...] = ()
    """The first whose condition holds is taken, and it may pass no tensor that would not be kept if every
    gradient came. Without one, autograd differentiates the reference."""
    unsplit: str | None = None
    """The axes of the data that no device mesh may split. Without it the operator takes no DTensor."""
    row_kernel: RowKernel | None = None
    """Without it, op_kernel/nk_<name>.cpp is written by hand."""
    cpu_kernel: bool = False
    """Whether op_cpu/ has a function of its name."""
    follows_layout: bool = False
    """Whether an output's strides follow an input's. The native path then takes only contiguous inputs."""
    listed_mixes: tuple[str, ...] = ()
    """Shortens the OpDef's list of dtype combinations, which would triple with each free operand. Float16
    meets bfloat16 there only among these inputs and dtype attributes, which must be all that decide a
    required operand's dtype. aclnn looks at required operands alone, so it still takes every mix."""

    @property
    def op_type(self) -> str:
        return "Nk" + self.name.title().replace("_", "")

    @property
    def tensor_names(self) -> list[str]:
        return [each.name for each in self.inputs] + [each.name for each in self.outputs]

    @property
    def required_count(self) -> int:
        """How many inputs a caller must name, if only as None."""
        return 1 + max(index for index, each in enumerate(self.inputs) if not each.optional)

    @property
    def schema(self) -> str:
        arguments = [
            f"Tensor{'?' * each.optional} {each.name}{'=None' * (index >= self.required_count)}"
            for index, each in enumerate(self.inputs)
        ]
        for each in self.attributes:
            default = list(each.default) if isinstance(each.default, tuple) else each.default
            arguments.append(f"{each.type} {each.name}={default!r}")
        return f"({', '.join(arguments)}) -> ({', '.join(f'Tensor {each.name}' for each in self.outputs)})"

    @property
    def has_views(self) -> bool:
        """Whether the CANN operator has one more attribute, which op_graph/views.h describes."""
        return any(each.view for each in self.inputs)

    @property
    def data(self) -> Input:
        """The input whose shape the others follow."""
        names = {operand.name for operand in self.inputs}
        return next(each for each in self.inputs if names.intersection(words(each.shape)) == {each.name})


@cache
def words(rule: str) -> list[str]:
    """The names in a rule: its function, then its arguments."""
    return re.findall(r"\w+", rule)


@cache
def _compiled(rule: str) -> Any:
    return compile(rule, f"<rule {rule}>", "eval")


def evaluate(rule: str, functions: dict[str, Any], values: Mapping[str, Any]) -> Any:
    return eval(_compiled(rule), functions, values)
