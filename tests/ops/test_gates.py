"""normkit.gated_activation and normkit.gated_rms_norm."""

import itertools
from functools import partial

import pytest
import torch

import normkit
from normkit import aclnn
from normkit.ops.gated_norm import GATED_NORM, GATED_NORM_GRAD
from normkit.tools.benchmark.modelled import model_unchecked
from normkit.tools.cases import select_cases
from normkit.tools.cases.gated_norm import ACTIVATIONS
from support import (
    DTYPES,
    activation_formula,
    assert_differentiates_like,
    assert_gates_are_right,
    forward_backward,
    gated_rms_formula,
    randn,
    saved_by,
)

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
FUNCTIONS = normkit.gated_activation, normkit.gated_rms_norm


@each_activation
@pytest.mark.parametrize("shape", [(5,), (3, 7, 72), (2, 1, 3, 2, 1, 2, 9), (3, 9001)], ids=str)
def test_every_form_with_mixed_dtypes(backend, activation, shape):
    for dtype, gate_dtype in zip(DTYPES, (*DTYPES[1:], DTYPES[0]), strict=True):
        assert_gates_are_right(
            randn(*shape, dtype=dtype), randn(*shape, dtype=gate_dtype, std=3.0), activation
        )


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gate_of_any_size_gives_the_right_finite_result(backend, activation, dtype):
    sizes = torch.cat([torch.logspace(-45, 38.5, 300, dtype=torch.float64), torch.linspace(0, 110, 441)])
    gate = torch.stack([sizes, -sizes]).to(dtype)
    ones = torch.ones_like(gate)
    exact = forward_backward(
        partial(activation_formula, activation=activation), (ones.double(), gate.double()), ones.double()
    )
    # Element by element: the accuracy rule would let the largest gate excuse all the others.
    limits = {"rtol": max(torch.finfo(dtype).eps, 1e-5), "atol": 1e-5}
    plain = forward_backward(partial(normkit.gated_activation, activation=activation), (ones, gate), ones)
    torch.testing.assert_close([t.double() for t in plain], exact, **limits)
    function = partial(normkit.gated_rms_norm, eps=0.0, activation=activation)
    out, _, pd_gate = forward_backward(function, (ones, gate), ones)
    torch.testing.assert_close([out.double(), pd_gate.double()], exact[::2], **limits)


@each_activation
def test_a_gate_that_is_not_finite_spoils_what_it_does_in_pytorch(backend, activation):
    x, gate = randn(2, 4), torch.tensor([[torch.nan, torch.inf, -torch.inf, 1], [1, 2, 3, 4]])
    for function, formula in zip(FUNCTIONS, (activation_formula, gated_rms_formula), strict=True):
        expected = formula(x, gate, activation=activation)
        torch.testing.assert_close(function(x, gate, activation=activation), expected, equal_nan=True)


@pytest.mark.parametrize("width", [24, 9001])
def test_any_gradient_may_be_left_out(backend, width):
    x, gate, weight = randn(3, width), randn(3, width), randn(width)
    rstd = GATED_NORM.overload(x, gate, weight)[1]
    for operands in (
        (x, gate, rstd, weight),
        (x, gate, None, None),
        (torch.cat([gate, x], -1), None, None, None),
    ):
        whole = GATED_NORM_GRAD.overload(x, *operands)
        for mask in itertools.product([True, False], repeat=3):
            expected = [t if wanted else t.new_empty(0) for t, wanted in zip(whole, mask, strict=True)]
            torch.testing.assert_close(GATED_NORM_GRAD.overload(x, *operands, output_mask=mask), expected)


def test_the_backward_keeps_the_inputs_and_a_number_for_each_normalised_row():
    x, gate, weight = (randn(*shape).requires_grad_() for shape in ((4, 8), (4, 8), (8,)))
    for function, args, others in (
        (normkit.gated_activation, (x, gate), []),
        (normkit.gated_activation, (x, None), []),
        (normkit.gated_rms_norm, (x, gate, weight), [(4, 1)]),
    ):
        inputs = {t.data_ptr() for t in args if t is not None}
        assert [t.shape for t in saved_by(function, *args)[1] if t.data_ptr() not in inputs] == others


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty_tensors(backend, shape):
    x, weight = torch.empty(shape), torch.ones(shape[-1])
    *others, pd_weight = forward_backward(normkit.gated_rms_norm, (x, x, weight), x)
    assert [t.shape for t in others] == [shape] * 3
    assert torch.equal(pd_weight, torch.zeros_like(weight))
    assert normkit.gated_activation(x, None).shape == (shape[0], shape[1] // 2)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_a_c_caller_may_pass_empty_tensors(shape):
    x, weight, rstd = torch.empty(shape), torch.ones(shape[-1]), torch.ones(shape[0], 1)
    for operator, args in (
        (GATED_NORM, (x, x, weight)),
        (GATED_NORM, (x, None, None, 0.0, "none")),
        (GATED_NORM_GRAD, (x, x, x, rstd, weight)),
        (GATED_NORM_GRAD, (x, x, x)),
    ):
        call, outputs = operator.arguments(*args), [t.fill_(7) for t in operator.allocate(*args)]
        aclnn.run_on_sim(
            operator.op_type, call[: operator.input_count], call[operator.input_count :], outputs
        )
        assert not any(t.any() for t in outputs)


def both(x, gate, weight, activation="silu", functions=FUNCTIONS):
    gated, normed = functions
    joint = torch.cat([normed(x, gate, weight, activation=activation), x], -1)
    return gated(gated(joint, None, activation, gate_first=False), gate, activation)


@each_activation
def test_second_derivatives(activation):
    tensors = [randn(*shape).requires_grad_() for shape in ((3, 4), (3, 4), (4,))]

    def second(functions, tensors):
        first = torch.autograd.grad(both(*tensors, activation, functions).sum(), tensors, create_graph=True)
        return [t.float() for t in torch.autograd.grad(sum(t.square().sum() for t in first), tensors)]

    expected = second((activation_formula, gated_rms_formula), [t.double() for t in tensors])
    torch.testing.assert_close(second(FUNCTIONS, tensors), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(second(FUNCTIONS, [t.double() for t in tensors]), expected)


def test_compiles_once_for_every_size():
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    formula = partial(both, functions=(activation_formula, gated_rms_formula))
    assert_differentiates_like(compiled, formula, (randn(3, 8), randn(3, 8), randn(8)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_differentiates_like(compiled, formula, (randn(5, 14), randn(5, 14), randn(14)))


@pytest.mark.parametrize("name", ["gated_norm/silu", "gated_norm_grad/silu"])
def test_dense_tensors_are_modelled_alike_at_any_width(name):
    (case,) = select_cases([name])
    shapes = (7 * 1001, 256), (256 * 7, 1001), (256 * 1001, 7)
    assert (
        len({model_unchecked(case, shape, torch.bfloat16, "Ascend910B1")["micros"] for shape in shapes}) == 1
    )
