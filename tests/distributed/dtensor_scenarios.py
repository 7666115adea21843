"""The operators on DTensors: values against one process, placements, and the collectives that they cost."""

import itertools
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from process_group import Scenarios, expect_collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import normkit
from normkit.tools.cases import CASES
from normkit.tools.cases.case import judge, on_cpu_as
from support import (
    activation_formula,
    ada_formula,
    ada_inputs,
    assert_errors_pass,
    forward_backward,
    gated_formula,
    gated_rms_formula,
    randn,
    residual_formula,
    rope_formula,
)

SCENARIOS = Scenarios()
R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)


@cache
def mesh():
    """A line of two ranks, or a square of four."""
    names = ("outer", "inner")[: dist.get_world_size() // 2]
    return init_device_mesh("cpu", (2,) * len(names), mesh_dim_names=names)


def split(tensor, placements=None):
    """Every rank has the whole tensor, so this needs no communication."""
    return distribute_tensor(tensor, mesh(), placements or (R,) * mesh().ndim, src_data_rank=None)


def check(function, formula, tensors, placements, results_lie, *, forward=None, backward=None):
    """`results_lie` has the placements of the output, then of each gradient. No collective, unless named."""
    dy = randn(*tensors[0].shape, dtype=tensors[0].dtype)
    leaves = [split(t, given).requires_grad_() for t, given in itertools.zip_longest(tensors, placements)]
    split_dy = split(dy, results_lie[0])
    with expect_collectives(**forward or {}):
        out = function(*leaves)
    with expect_collectives(**backward or {}):
        results = [out, *torch.autograd.grad(out, leaves, split_dy)]
    assert [result.placements for result in results] == list(results_lie)
    errors = judge(
        list(map(str, range(len(results)))),
        [result.full_tensor() for result in results],
        lambda dtype: forward_backward(formula, on_cpu_as(tensors, dtype), dy.to(dtype)),
    )
    assert_errors_pass(errors)


def check_ada(shape, x_lies, scale_lies, scale_grad_lies, affine_grad_lies, per_token=False):
    tensors = ada_inputs(*shape, per_token=per_token)
    results_lie = [x_lies] * 2 + [scale_grad_lies] * 2 + [affine_grad_lies] * 2
    check(normkit.ada_layer_norm, ada_formula, tensors, [x_lies, scale_lies, scale_lies], results_lie)


@SCENARIOS.add(
    ranks=[2],
    replicated=((2, 6, 16), (R,), (R,), (R,), (R,)),
    batch=((4, 6, 16), (S0,), (S0,), (S0,), (P,)),
    batch_with_whole_scale=((4, 6, 16), (S0,), (R,), (S0,), (P,)),
    batch_uneven=((3, 6, 16), (S0,), (S0,), (S0,), (P,)),
    batch_empty_shard=((1, 6, 16), (S0,), (S0,), (S0,), (P,)),
    sequence=((2, 6, 16), (S1,), (R,), (P,), (P,)),
    sequence_as_long_as_a_row=((2, 16, 16), (S1,), (R,), (P,), (P,)),
    sequence_uneven=((2, 3, 16), (S1,), (R,), (P,), (P,)),
    sequence_empty_shard=((2, 1, 16), (S1,), (R,), (P,), (P,)),
    per_token=((2, 3, 16), (S1,), (S1,), (S1,), (P,), True),
    no_batch_axis=((5, 16), (S0,), (R,), (P,), (P,)),
    second_batch_axis=((2, 3, 4, 16), (S1,), (S1,), (S1,), (P,)),
)
@SCENARIOS.add(
    ranks=[4],
    batch_and_sequence=((4, 6, 16), (S0, S1), (S0, R), (S0, P), (P, P)),
    uneven=((3, 5, 16), (S1, S0), (R, S0), (P, S0), (P, P)),
    empty_shards=((1, 1, 16), (S0, S1), (S0, R), (S0, P), (P, P)),
    sequence_twice=((2, 7, 16), (S1, S1), (R, R), (P, P), (P, P)),
    batch_twice=((3, 4, 16), (S0, S0), (S0, S0), (S0, S0), (P, P)),
    one_mesh_dim_unused=((2, 6, 16), (R, S1), (R, R), (R, P), (R, P)),
    per_token=((3, 5, 16), (S0, S1), (S0, S1), (S0, S1), (P, P), True),
)
def ada_layer_norm(*args):
    check_ada(*args)


@SCENARIOS.add(ranks=[2])
def rms_with_a_shared_scale():
    options = {"norm": "rms", "scale_offset": 0.0}
    functions = partial(normkit.ada_layer_norm, **options), partial(ada_formula, **options)
    for lies, batch in itertools.product([(S0,), (S1,)], (3, 1)):
        check(*functions, [randn(batch, 5, 16), randn(16), randn(16)], [lies], [lies, lies, (P,), (P,)])


@SCENARIOS.add(ranks=[2])
def absent_tensors_are_told_apart():
    """Two calls that differ only in which of two like tensors is None."""
    x, scale, vector = randn(5, 16), randn(16), randn(16)
    for name in ("shift", "weight", "bias"):

        def call(function, x, scale, vector, name=name):
            return function(x, scale, **{name: vector})

        functions = partial(call, normkit.ada_layer_norm), partial(call, ada_formula)
        check(*functions, [x, scale, vector], [(S0,)], [(S0,), (S0,), (P,), (P,)])


@SCENARIOS.add(ranks=[2])
def a_split_row_is_gathered():
    gathers = {"allgather": 1}
    tensors = ada_inputs(2, 6, 15)[:3]
    check(
        normkit.ada_layer_norm, ada_formula, tensors, [(S2,)], [(R,)] * 4, forward=gathers, backward=gathers
    )


@SCENARIOS.add(ranks=[4])
def a_split_row_is_gathered_and_the_batch_stays():
    gathers = {"allgather": 1}
    tensors, lies = ada_inputs(4, 6, 16)[:3], [(S0, S2), (S0, R), (S0, R)]
    check(
        normkit.ada_layer_norm, ada_formula, tensors, lies, [(S0, R)] * 4, forward=gathers, backward=gathers
    )


@SCENARIOS.add(ranks=[2])
def partial_inputs_are_summed_first():
    x, scale, dy = randn(2, 6, 16), randn(2, 16), randn(2, 6, 16)
    share = (0.25, 0.75)[dist.get_rank()]
    partial_x, partial_dy = (DTensor.from_local(share * t, mesh(), [P]) for t in (x, dy))
    results = forward_backward(normkit.ada_layer_norm, [partial_x, split(scale)], partial_dy)
    for result, expected in zip(results, forward_backward(ada_formula, [x, scale], dy), strict=True):
        torch.testing.assert_close(result.full_tensor(), expected)


@SCENARIOS.add(ranks=[2])
def a_strided_split_stays():
    """Flattening batch and split tokens interleaves the ranks' rows."""
    x, scale = randn(3, 4, 16), randn(12, 16)
    rows = split(x, [S1]).view(12, 16)
    with expect_collectives():
        out = normkit.ada_layer_norm(rows, split(scale))
    assert out.placements == rows.placements
    torch.testing.assert_close(out.full_tensor(), ada_formula(x.view(12, 16), scale))


@SCENARIOS.add(ranks=[2])
def rows_stay_split_and_the_shift_gradient_counts_them_all():
    x = split(torch.tensor([1.0, 2, 3, 4]).repeat(1, 4, 1), [S1])
    scale, shift = split(torch.zeros(1, 4)), split(torch.zeros(1, 4)).requires_grad_()
    out = normkit.ada_layer_norm(x, scale, shift, eps=1e-6)
    out.backward(torch.ones_like(out))
    assert out.placements == (S1,)
    z = torch.tensor([-1.3416, -0.4472, 0.4472, 1.3416])
    torch.testing.assert_close(out.to_local(), z.repeat(1, 2, 1), atol=1e-4, rtol=0)
    assert shift.grad.full_tensor().tolist() == [[4, 4, 4, 4]]


@SCENARIOS.add(ranks=[2], backends=["cpu"])
def inference_mode_and_errors():
    x, scale = randn(2, 6, 16), randn(2, 16)
    with torch.inference_mode():
        out = normkit.ada_layer_norm(split(x, [S1]), split(scale))
        torch.testing.assert_close(out.full_tensor(), ada_formula(x, scale))
    with pytest.raises(ValueError, match=r"scale must be \[2, 16\].* got \[2, 8\]"):
        normkit.ada_layer_norm(split(x, [S1]), split(scale[:, :8]))


@SCENARIOS.add(ranks=[2], tokens=(1, (S1,), (P,)), two_axes=(2, (S0,), (P,)))
@SCENARIOS.add(ranks=[4], both=(1, (S0, S1), (P, P)))
def layer_norm(axes, lies, parameter_grads_lie):
    shape = (3, 5, 16)[-axes:]
    functions = (lambda x, *affine, f=f: f(x, shape, *affine) for f in (normkit.layer_norm, F.layer_norm))
    tensors = [randn(3, 5, 16), randn(*shape), randn(*shape)]
    check(*functions, tensors, [lies], [lies, lies, parameter_grads_lie, parameter_grads_lie])


@SCENARIOS.add(ranks=[2], tokens=((S1,), (P,)), heads=((S2,), (P,)))
def rms_norm(lies, weight_grad_lies):
    functions = (lambda x, weight, f=f: f(x, [8], weight) for f in (normkit.rms_norm, F.rms_norm))
    check(*functions, [randn(2, 5, 3, 8), randn(8)], [lies], [lies, lies, weight_grad_lies])


@SCENARIOS.add(ranks=[2], batch=((S0,), (S0,)), tokens=((S1,), (P,)))
@SCENARIOS.add(ranks=[4], both=((S0, S1), (S0, P)))
def residual_norm(lies, shared_grads_lie):
    def summed(function):
        return lambda *tensors: torch.add(*function(*tensors))

    tensors = [*randn(2, 3, 5, 16), *randn(3, 3, 16)]
    results_lie = [lies] * 3 + [shared_grads_lie] * 3
    check(summed(normkit.residual_norm), summed(residual_formula), tensors, [lies, lies], results_lie)


@SCENARIOS.add(ranks=[2], tokens=((S1,), (P,)), channels=((S2,), (S1,)))
def gated_residual(lies, gate_grad_lies):
    tensors = [*randn(2, 3, 5, 16), randn(3, 16)]
    check(normkit.gated_residual, gated_formula, tensors, [lies, lies], [lies] * 3 + [gate_grad_lies])


@SCENARIOS.add(ranks=[2], tokens=((S1,), (S1,), (P,)), channels=((S2,), (R,), (R,)))
def gates(lies, normed_lies, weight_grad_lies):
    x, gate = randn(2, 3, 5, 16)
    check(normkit.gated_activation, activation_formula, [x, gate], [lies] * 2, [lies] * 3)
    gathers = {"allgather": 2 * (lies != normed_lies)}
    results_lie = [normed_lies] * 3 + [weight_grad_lies]
    tensors = [x, gate, randn(16)]
    check(
        normkit.gated_rms_norm,
        gated_rms_formula,
        tensors,
        [lies] * 2,
        results_lie,
        forward=gathers,
        backward=gathers,
    )
    # No rank has both halves of a split row.
    out = normkit.gated_activation(split(x, lies), None)
    assert out.placements == normed_lies
    torch.testing.assert_close(out.full_tensor(), activation_formula(x, None))


@SCENARIOS.add(
    ranks=[2],
    tokens_with_their_tables=((S1,), (S0,), False, (S1,), (P,)),
    tokens_with_whole_tables=((S1,), (R,), True, (S1,), (P,)),
    heads=((S2,), (R,), False, (S2,), (P,)),
    heads_under_one_norm=((S2,), (R,), True, (R,), (R,)),
)
@SCENARIOS.add(ranks=[4], tokens_and_heads=((S1, S2), (S0, R), False, (S1, S2), (P, P)))
def norm_rope(x_lies, tables_lie, across_heads, out_lies, weight_grad_lies):
    tables, gathers = randn(2, 5, 1, 8), {"allgather": int(x_lies != out_lies)}
    check(
        lambda x, weight: normkit.norm_rope(
            x, *(split(t, tables_lie) for t in tables), weight, across_heads=across_heads
        ),
        lambda x, weight: rope_formula(x, *tables, weight, across_heads=across_heads),
        [randn(2, 5, 3, 8), randn(24 if across_heads else 8)],
        [x_lies],
        [out_lies, out_lies, weight_grad_lies],
        forward=gathers,
        backward=gathers,
    )


@SCENARIOS.add(ranks=[2], before=(-1, (S1,), (S1,)), after=(1, (S2,), (S2,)), on=(1, (S1,), (R,)))
@SCENARIOS.add(ranks=[4], around=(1, (S0, S2), (S0, S2)), on=(2, (S0, S2), (S0, R)))
def softmax(dim, x_lies, out_lies):
    gathers = {"allgather": int(x_lies != out_lies)}
    for ours, theirs in (normkit.softmax, torch.softmax), (normkit.log_softmax, torch.log_softmax):
        functions = partial(ours, dim=dim), partial(theirs, dim=dim)
        check(*functions, [randn(1, 5, 7)], [x_lies], [out_lies] * 2, forward=gathers)


@SCENARIOS.add(
    ranks=[2], backends=["cpu"], **{case.name: (case,) for case in CASES if case.operator.declaration.unsplit}
)
def operator_split_on_each_axis(case):
    args = case.arguments((3, 4, 5, 8), torch.float32)
    for axis in range(4):
        first, *others = args
        rest = [split(arg) if isinstance(arg, torch.Tensor) else arg for arg in others]
        outputs = case.run((split(first, [Shard(axis % first.dim())]), *rest))
        assert_errors_pass(case.errors(args, [output.full_tensor() for output in outputs]), f"axis {axis}")
