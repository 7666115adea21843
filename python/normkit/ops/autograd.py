"""An operator's backward on the Python path: as it is declared, or else through the reference."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from normkit._torch_internals.eager import below_autograd, transforms_active
from normkit.ops import checks
from normkit.ops.inference import Scope, apply, describe, existing_outputs, remembered
from normkit.ops.rules import Operand

if TYPE_CHECKING:
    from normkit.ops.operator import Operator, Outputs


class _GradientOf(NamedTuple):
    output: str


class _Widened(NamedTuple):
    name: str


class _HasTangent(Exception):
    pass


class _Probe(torch.autograd.Function):
    """Notices a tangent, which nothing else can do for free: a compiled graph enters a level of forward-mode
    AD without telling Python."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> "Outputs":
        return ()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise _HasTangent


class _Plan(NamedTuple):
    """A call of the gradient operator."""

    sources: dict[str, Any]
    """Of its arguments."""
    results: dict[str, Any]
    """The source of each needed gradient. A string names one of the operator's outputs."""
    kept: list[str]
    constants: list[str]
    """The forward's outputs whose gradients it does not take."""


def autograd_kernel(operator: "Operator", by_name: Mapping[str, "Operator"]) -> Callable[..., "Outputs"]:
    # torch.library.register_autograd would give silent zero tangents under forward-mode AD.
    ways = operator.declaration.backward
    inputs = operator.names[: operator.input_count]
    lacking = [index for index, name in enumerate(inputs) if ways and name not in ways[0].gives]

    def forward(ctx: Any, *call: Any) -> "Outputs":
        with below_autograd():
            outputs = operator.dispatch(*call)
        ctx.set_materialize_grads(False)
        ctx.attrs = call[len(inputs) :]
        ctx.save_for_backward(*(_keep(ctx, operator, call, outputs) if ways else call[: len(inputs)]))
        return outputs

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        came = {name: grad for name, grad in zip(operator.results, grads, strict=True) if grad is not None}
        found: dict[str, Tensor | None] = {}
        if came and ways:
            found = _declared_backward(ctx, operator, by_name[ways[0].operator.name], came)
        elif came:
            found = _backward_of_reference(ctx, operator, came)
        return tuple(map(found.get, operator.names))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(operator.op_type, (_Probe,), methods)

    def run(*args: Any) -> "Outputs":
        call = operator.arguments(*args)
        tensors = [t for t in call[: len(inputs)] if t is not None]
        records = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        lacks_way = records and any(
            call[index] is not None and call[index].requires_grad for index in lacking
        )
        if not (lacks_way or transforms_active()):
            with suppress(_HasTangent):
                if records:
                    return function.apply(*call)  # type: ignore[no-any-return]
                _Probe.apply(*tensors)  # type: ignore[no-untyped-call]
                with below_autograd():
                    return operator.dispatch(*call)
        return operator.run_reference(*call)

    return run


@remembered
def _plan(operator: "Operator", described: Any, needs: Sequence[bool], came: Container[str]) -> _Plan:
    """``described`` has the forward's arguments and outputs, and ``came`` those outputs with a gradient."""
    needed, declaration = list(compress(operator.names, needs)), operator.declaration
    scope = dict(zip((*operator.names, *operator.results), described, strict=True))
    existing = zip(operator.results, existing_outputs(declaration, scope), strict=True)
    scope |= {name: None for name, exists in existing if not exists}

    def has_come(output: Operand | None) -> bool:
        return output is not None and output.name in came

    scope |= {
        "came": has_come,
        "grad_of": lambda output: _GradientOf(output.name) if has_come(output) else None,
        "needs": lambda operand: operand is not None and operand.name in needed,
        "widened": lambda operand: operand and _Widened(operand.name),
    }
    way = next(way for way in declaration.backward if apply(way.when, scope))
    sources = {name: apply(rule, scope) for name, rule in way.arguments.items()}
    outputs = [each.name for each in way.operator.outputs]
    scope |= {name: name for name in outputs if name not in scope}
    results = {name: apply(way.gives[name], scope) for name in needed if name in way.gives}
    if any(each.name == "output_mask" for each in way.operator.attributes):
        sources["output_mask"] = [name in results.values() for name in outputs]
    # In the order of the native path. A checkpoint pairs saved tensors by it, and may recompute on that path.
    tensors = [sources.get(each.name) for each in way.operator.inputs]
    kept = [source.name for source in tensors if isinstance(source, Operand | _Widened)]
    flowing = [source.output for source in tensors if isinstance(source, _GradientOf)]
    return _Plan(sources, results, kept, [name for name in operator.results if name not in flowing])


def _keep(ctx: Any, operator: "Operator", call: Sequence[Any], outputs: "Outputs") -> list[Tensor]:
    values = dict(zip((*operator.names, *operator.results), (*call, *outputs), strict=True))
    ctx.described = describe(values, values.values())
    ctx.whole = _plan(operator, ctx.described, ctx.needs_input_grad, operator.results)
    ctx.mark_non_differentiable(*map(values.get, ctx.whole.constants))
    return [values[name] for name in ctx.whole.kept]


def _declared_backward(
    ctx: Any, operator: "Operator", gradient: "Operator", came: dict[str, Tensor]
) -> dict[str, Tensor | None]:
    sources, results, _, _ = _plan(operator, ctx.described, ctx.needs_input_grad, tuple(came))
    kept = dict(zip(ctx.whole.kept, ctx.saved_tensors, strict=True))

    def value_of(source: Any) -> Any:
        if isinstance(source, _GradientOf):
            return came[source.output]
        if isinstance(source, _Widened):
            checks.check_storage(**{source.name: kept[source.name]})
            return checks.widened(kept[source.name])
        return kept[source.name] if isinstance(source, Operand) else source

    computed: dict[str, Tensor] = {}
    if any(isinstance(source, str) for source in results.values()):
        arguments = {name: value_of(source) for name, source in sources.items()}
        if torch.is_grad_enabled():
            _refresh_statistics(ctx, operator, sources, arguments)
        computed = dict(zip(gradient.results, gradient(*gradient.arguments(**arguments)), strict=True))
    return {
        name: computed[source] if isinstance(source, str) else value_of(source)
        for name, source in results.items()
    }


def _refresh_statistics(ctx: Any, operator: "Operator", sources: Scope, arguments: dict[str, Any]) -> None:
    """The saved statistics are constants, and a second derivative must see how they depend on the data.

    They follow from those of the forward's inputs that the gradient operator takes under the same names. If
    it takes an output as its data, the optional ones have had their effect on that.
    """
    stale = {
        name: s.name
        for name, s in sources.items()
        if isinstance(s, Operand) and s.name in ctx.whole.constants
    }
    if stale:
        inputs = operator.declaration.inputs
        is_own_data = sources[inputs[0].name].name == inputs[0].name
        data, *others = (
            arguments.get(each.name) if is_own_data or not each.optional else None for each in inputs
        )
        if data is not None and checks.compute_dtype(map(arguments.get, stale)) is torch.float64:
            checks.check_storage(**{operator.names[0]: data})
            data = data.double()
        fresh = dict(zip(operator.results, operator.run_reference(data, *others, *ctx.attrs), strict=True))
        arguments |= {name: fresh[output] for name, output in stale.items()}


def _backward_of_reference(
    ctx: Any, operator: "Operator", came: dict[str, Tensor]
) -> dict[str, Tensor | None]:
    needed = list(compress(operator.names, ctx.needs_input_grad))
    with torch.enable_grad():
        # Fresh views: one input may be computed from another, and that path is not this node's.
        named = zip(operator.names, ctx.saved_tensors, strict=False)
        inputs = {name: t.view_as(t) if name in needed else t for name, t in named}
        results = operator.run_reference(*inputs.values(), *ctx.attrs)
    used = {
        name: t for name, t in zip(operator.results, results, strict=True) if name in came and t.requires_grad
    }
    found = torch.autograd.grad(
        list(used.values()),
        [inputs[name] for name in needed],
        [came[name] for name in used],
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    return dict(zip(needed, found, strict=True))
