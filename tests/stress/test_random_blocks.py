"""The block functions through autograd, with each operand's presence, shape, dtype and layout drawn.

Which of them are trained is drawn too, and decides the gradient operators' masks.
"""

import random

import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from random_calls import LAYOUTS, SOCS, describe, shapes

import normkit
from normkit import aclnn
from normkit.backend import BACKENDS
from normkit.tools.cases.case import Sampler, judge, on_cpu_as
from normkit.tools.cases.terms import largest_terms
from support import (
    DTYPES,
    activation_formula,
    ada_formula,
    assert_errors_pass,
    gated_formula,
    gated_rms_formula,
    residual_formula,
    rope_formula,
)

many_examples = settings(max_examples=2 * settings().max_examples)


class Operands:
    def __init__(self, data, shape):
        seed = data.draw(st.integers(0, 2**32), label="seed")
        self.draw, self.shape, self.rng = data.draw, shape, random.Random(seed)
        self.sampler = Sampler(shape, torch.float32, seed)

    def choice(self, *options):
        return self.draw(st.sampled_from(options))

    def tensor(self, shape=None, dtype=None):
        """Dense, permuted, cut from a larger tensor, misaligned, or repeated along an axis."""
        values = self.sampler.normal(shape, dtype or self.choice(*DTYPES), mean=0.3)
        layout = self.draw(st.integers(0, len(LAYOUTS)))
        if layout < len(LAYOUTS):
            return LAYOUTS[layout](self.rng, values)
        return (
            values.narrow(self.rng.randrange(values.dim() - 1), 0, 1).expand_as(values)
            if values.dim() > 1
            else values
        )

    def shared_shape(self, width):
        return (*(self.choice(1, size) for size in self.shape[:-1]), width)

    def maybe(self, shape):
        return self.tensor(shape) if self.draw(st.booleans()) else None


def rstd_of(rows, norm, eps, axes=1):
    rows = rows.double().flatten(-axes)
    spread = rows.var(-1, correction=0) if norm == "layer" else rows.square().mean(-1)
    return None if norm is None else (spread + eps).rsqrt()


def check(operands, function, formula, named, **for_terms):
    """``formula`` also gets the function's own results, as it rounded them."""
    tensors = list(named.values())
    given_at = [index for index, tensor in enumerate(tensors) if tensor is not None]
    trained = sorted(operands.draw(st.sets(st.sampled_from(given_at), min_size=1), label="trained"))
    with normkit.use_backend("reference"):
        outputs = function(*tensors)
    used = operands.choice((0, 1), (0,), (1,)) if len(outputs) == 2 else (0,)
    grads = [operands.tensor(dtype=outputs[index].dtype) for index in used]
    note(describe([*tensors, *grads]))

    def train(run, tensors, grads):
        leaves = [t if t is None else t.detach().requires_grad_(i in trained) for i, t in enumerate(tensors)]
        outputs = run(*leaves)
        live = [(outputs[i], grad) for i, grad in zip(used, grads, strict=True) if outputs[i].requires_grad]
        if live:
            torch.autograd.backward(*zip(*live, strict=True))
        return [
            *outputs,
            *(torch.zeros_like(t) if t.grad is None else t.grad for t in map(leaves.__getitem__, trained)),
        ]

    soc = operands.choice(*SOCS)
    names = ["out", "total"][: len(outputs)] + [f"pd_{list(named)[index]}" for index in trained]
    for backend in BACKENDS:
        with normkit.use_backend(backend), aclnn.use_soc(soc):
            results = train(function, tensors, grads)

        def peer_in(dtype, results=results):
            return train(lambda *t: formula(results, *t), on_cpu_as(tensors, dtype), on_cpu_as(grads, dtype))

        errors = judge(
            names, results, peer_in, lambda: largest_terms({"grad": grads[0], **named, **for_terms})
        )
        assert_errors_pass(errors, f"on {backend}")


@many_examples
@given(st.data(), shapes(5, 20_000), st.sampled_from(["ada", "residual", "gated"]))
def test_row_functions(data, shape, kind):
    operands, width = Operands(data, shape), shape[-1]
    x, y = operands.tensor(), operands.tensor()
    gate = operands.maybe(operands.shared_shape(operands.choice(width, width, 1)))
    residual = {"x": x, "y": y, "gate": gate}
    if kind == "gated":
        return check(
            operands, lambda *t: [normkit.gated_residual(*t)], lambda _, *t: [gated_formula(*t)], residual
        )
    rest = {
        "scale": (operands.tensor if kind == "ada" else operands.maybe)(operands.shared_shape(width)),
        "shift": operands.maybe(operands.shared_shape(width)),
        "weight": operands.maybe([width]),
        "bias": operands.maybe([width]),
    }
    options = {
        "norm": operands.choice("layer", "rms"),
        "scale_offset": operands.choice(1.0, 0.0),
        "out_dtype": operands.choice(None, *DTYPES),
        "eps": operands.choice(1e-2, 1e-5),
    }
    rows = x if kind == "ada" else normkit.gated_residual(x, y, gate)
    for_terms = {"rstd": rstd_of(rows, options["norm"], options["eps"]), **options}
    if kind == "ada":
        return check(
            operands,
            lambda *t: [normkit.ada_layer_norm(*t, **options)],
            lambda _, *t: [ada_formula(*t, **options)],
            {"x": x, **rest},
            **for_terms,
        )
    check(
        operands,
        lambda *t: normkit.residual_norm(*t, **options),
        lambda results, *t: residual_formula(*t, stored=results[1].detach(), **options),
        residual | rest,
        **for_terms,
    )


@many_examples
@given(st.data(), shapes(5, 20_000), st.sampled_from(["apart", "halves", "rms"]))
def test_gates(data, shape, kind):
    operands = Operands(data, shape)
    x, gate = operands.tensor(), operands.tensor()
    options = {"activation": operands.choice("silu", "gelu_tanh", "sigmoid")}
    function, formula, named = normkit.gated_activation, activation_formula, {"x": x, "gate": gate}
    if kind == "halves":
        named = {"x": operands.tensor((*shape[:-1], 2 * shape[-1])), "gate": None}
        options["gate_first"] = operands.choice(True, False)
    elif kind == "rms":
        function, formula = normkit.gated_rms_norm, gated_rms_formula
        named["weight"] = operands.maybe(shape[-1:])
    rstd = rstd_of(x, "rms" if kind == "rms" else None, 1e-6)
    check(
        operands,
        lambda *t: [function(*t, **options)],
        lambda _, *t: [formula(*t, **options)],
        named,
        rstd=rstd,
    )


@many_examples
@given(st.data(), shapes(5, 20_000))
def test_norm_rope(data, shape):
    shape = (*shape[:-1], min(max(shape[-1], 2), 1024))  # A head has at least one pair.
    operands, head = Operands(data, shape), shape[-1]
    width = 2 * data.draw(st.just(head // 2) | st.integers(1, head // 2), label="pairs")
    table_shape = operands.shared_shape(operands.choice(width, width // 2))
    dtype = operands.choice(*DTYPES)
    if operands.choice("apart", "in turns") == "apart":
        cos, sin = (operands.tensor(table_shape, dtype) for _ in range(2))
    else:
        cos, sin = operands.sampler.normal((*table_shape, 2), dtype).unbind(-1)
    norm, across_heads = operands.choice("rms", "layer", None), operands.choice(False, True)
    affine = [operands.maybe([head * shape[-2] if across_heads else head]) for _ in range(2)] if norm else []
    options = {
        "norm": norm,
        "interleaved": operands.choice(True, False),
        "rotary_dim": width,
        "across_heads": across_heads,
    }
    note(describe([cos, sin]))
    x = operands.tensor()
    check(
        operands,
        lambda x, *t: [normkit.norm_rope(x, cos, sin, *t, **options)],
        lambda _, x, *t: [rope_formula(x, cos, sin, *t, **options)],
        dict(zip(("x", "weight", "bias"), (x, *affine), strict=False)),
        cos=cos,
        sin=sin,
        rstd=rstd_of(x, norm, 1e-6, 1 + across_heads),
    )
