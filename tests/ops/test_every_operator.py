"""Rules that hold for each row of the table of cases, and so for each operator."""

from functools import partial
from pathlib import Path

import pytest
import torch

import normkit
from normkit.ops import OPERATORS
from normkit.tools.cases import CASES, select_cases
from normkit.tools.cases.case import as_leaf
from support import assert_errors_pass, same_bits

FIRST_CASES = list({case.operator.name: case for case in reversed(CASES)}.values())


def by_name(case):
    return case.name


def tensors_of(args):
    return [arg for arg in args if isinstance(arg, torch.Tensor)]


def small_arguments(case, dtype=torch.float32):
    return case.arguments(min(case.verify_shapes, key=lambda shape: torch.Size(shape).numel()), dtype)


def test_the_released_schemas_stay_as_they_are():
    released = Path(__file__).with_name("released_schemas.txt").read_text().splitlines()
    assert len(released) == 14
    assert set(released) <= {str(operator.overload._schema) for operator in OPERATORS}


def test_each_operator_has_a_case():
    assert {case.operator for case in CASES} == set(OPERATORS)


@pytest.mark.parametrize("case", CASES, ids=by_name)
def test_accurate_repeatable_and_overwrites_nothing(case, backend, dtype):
    args = small_arguments(case, dtype)
    before = [t.clone() for t in tensors_of(args)]
    outputs = case.run(args)
    assert_errors_pass(case.errors(args, outputs))
    assert same_bits(outputs, case.run(args))
    assert same_bits(tensors_of(args), before)
    storages = [t.untyped_storage().data_ptr() for t in outputs if t.numel()]
    assert len(set(storages)) == len(storages)
    assert not set(storages) & {t.untyped_storage().data_ptr() for t in tensors_of(args)}


@pytest.mark.parametrize("case", FIRST_CASES, ids=by_name)
def test_layout_does_not_change_the_result(case, backend):
    def interleaved(arg):
        return (
            torch.stack([arg, torch.full_like(arg, 7)], -1)[..., 0] if isinstance(arg, torch.Tensor) else arg
        )

    args = small_arguments(case)
    outputs = case.run(tuple(map(interleaved, args)))
    assert all(output.is_contiguous() for output in outputs)
    assert_errors_pass(case.errors(args, outputs))


@pytest.mark.parametrize("case", FIRST_CASES, ids=by_name)
def test_opcheck(case, backend):
    args = small_arguments(case)
    leaves = [as_leaf(a) if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args]
    check = partial(torch.library.opcheck, case.operator.overload)
    results = check(
        tuple(leaves), test_utils=["test_schema", "test_autograd_registration", "test_faketensor"]
    )
    # Tracing sees only the fake kernel, so one backend is enough for that slow check. It is slower still
    # through a reference, so it leaves out the tables' gradients and second derivatives.
    if backend == "cpu":
        traced = case.trained(args) if case.operator.declaration.backward else args
        results |= check(traced, test_utils=["test_aot_dispatch_dynamic"])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", FIRST_CASES, ids=by_name)
def test_meta_tensors_give_shapes(case):
    args = small_arguments(case)
    on_meta = case.run(tuple(arg.to("meta") if isinstance(arg, torch.Tensor) else arg for arg in args))
    assert [(t.shape, t.dtype) for t in on_meta] == [(t.shape, t.dtype) for t in case.run(args)]


@pytest.mark.parametrize("case", [case for case in CASES if case.step], ids=by_name)
def test_each_step_trains_as_pytorch_does(case):
    args = small_arguments(case, torch.bfloat16)
    outputs = case.step.fused(*args)
    grads = [torch.randn_like(t) for t in (outputs if isinstance(outputs, tuple) else [outputs])]
    assert_errors_pass(case.step_errors(case.step, args, grads))
    torch.testing.assert_close(case.step.eager(*args), outputs, rtol=0.05, atol=0.1)


def test_arguments_keep_their_strides_on_another_device():
    (case,) = select_cases(["norm_rope/qkv"])
    here, there = (
        tensors_of(case.arguments((2, 5, 3, 8), torch.float16, device)) for device in ("cpu", "meta")
    )
    assert not here[0].is_contiguous()
    assert [(t.stride(), t.storage_offset()) for t in there] == [
        (t.stride(), t.storage_offset()) for t in here
    ]


@pytest.mark.parametrize("case", CASES, ids=by_name)
@pytest.mark.parametrize(("soc", "cores"), [("Ascend910B1", 48), ("Ascend910B3", 40)])
def test_each_core_count(case, soc, cores):
    for shape in case.verify_shapes:
        args = case.arguments(shape, torch.bfloat16)
        with normkit.simulate(soc) as run:
            assert_errors_pass(case.errors(args, case.run(args)), shape)
        assert {launch.op for launch in run.launches} - {"Contiguous"} == {case.operator.op_type}
        assert all(launch.cores <= cores for launch in run.launches)
