"""Shape inference, dtype inference and tiling of the SyncBatchNorm operators, as CANN calls them."""

import itertools
import math

import pytest
import torch

from normkit.aclnn import host
from tiling_structs import read_struct

GATHER, REDUCE, ELEMT = (
    f"NkSyncBatchNorm{name}" for name in ("GatherStats", "BackwardReduce", "BackwardElemt")
)
F32, F16, BF16, I32 = torch.float32, torch.float16, torch.bfloat16, torch.int32

# Inputs, then outputs.
COMBINATIONS = {
    GATHER: {(t, t, I32, t, t): [t] * 4 for t in (F32, F16, BF16)},
    REDUCE: {(t,) * 4: [t] * 2 for t in (F32, F16, BF16)},
    ELEMT: {(t, t, *[v] * 5): [t] for t in (F32, F16, BF16) for v in (t, F32)},
}


def specs(op, shapes):
    return [(shape, I32 if (op, index) == (GATHER, 2) else F32) for index, shape in enumerate(shapes)]


def elemt_shapes(data, vector):
    return [data] * 2 + [vector] * 5


@pytest.mark.parametrize("op", COMBINATIONS)
def test_dtype_rule_takes_the_listed_combinations_and_no_other(op):
    accepted = {}
    for dtypes in itertools.product((F32, F16, BF16, I32), repeat=len(host.op_def(op)["inputs"])):
        # Of 16,384 combinations, those with three dtypes or more would add time and no new way to fail.
        if len(set(dtypes) - {I32}) <= 2 and dtypes.count(I32) <= 1:
            try:
                accepted[dtypes] = host.infer_dtypes(op, [([2], dtype) for dtype in dtypes])
            except ValueError:
                continue
    assert accepted == COMBINATIONS[op]
    assert len(host.op_def(op)["inputs"][0]["dtypes"]) == len(accepted)


@pytest.mark.parametrize(
    ("op", "inputs", "outputs"),
    [
        (GATHER, [[4, 6], [4, 6], [4], [6], [6]], [[6]] * 4),
        (GATHER, [[-1, 6], [4, -1], [-2], [6], [-1]], [[6]] * 4),
        (GATHER, [[-2]] * 5, [[-1]] * 4),
        (REDUCE, [[-1, 6], [2, 6], [-2], [2, -1]], [[-1, 6]] * 2),
        (REDUCE, [[-2]] * 4, [[-2]] * 2),
        (ELEMT, elemt_shapes([-1, 6, -1, -1], [6]), [[-1, 6, -1, -1]]),
        (ELEMT, elemt_shapes([2, 5, 5, 6], [1, 1, 1, -1]), [[2, 5, 5, 6]]),
        (ELEMT, elemt_shapes([2, 5, 5, 6], [-1] * 4), [[2, 5, 5, 6]]),
        (ELEMT, elemt_shapes([-2], [6]), [[-2]]),
    ],
)
def test_shapes_known_and_unknown(op, inputs, outputs):
    assert host.infer_shapes(op, specs(op, inputs)) == outputs


@pytest.mark.parametrize("callback", [host.infer_shapes, host.tile])
@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        (GATHER, [[6], [6], [1], [6], [6]], r"total_sum must be \[ranks, channels\]"),
        (GATHER, [[4, 6], [4, 6], [3], [6], [6]], r"sample_count must be \[4\]"),
        (GATHER, [[4, 6], [4, 6], [4], [6], [5]], r"variance must be \[6\]"),
        (REDUCE, [[6], [6], [6], [1]], r"invert_std must be \[6\]"),
        (ELEMT, elemt_shapes([2, 5, 6], [6]), "mean must be as long as axis 1"),
        (ELEMT, elemt_shapes([2, 5, 6], [5, 1]), "mean must be as long as axis 1"),
        (ELEMT, elemt_shapes([2, 5, 6], [2, 1, 6]), "mean must be as long as axis 1"),
        (ELEMT, [*elemt_shapes([2, 5, 6], [5])[:-1], [1, 5, 1]], r"mean_dy_xmu must be \[5\]"),
    ],
)
def test_wrong_shapes_are_refused_by_name(callback, op, inputs, message):
    outputs = {GATHER: [([6], F32)] * 4, REDUCE: [([6], F32)] * 2, ELEMT: [(inputs[0], F32)]}[op]
    with pytest.raises(ValueError, match=message):
        callback(op, specs(op, inputs), *([(), outputs] if callback is host.tile else []))


@pytest.mark.parametrize(("attrs", "message"), [([math.inf, 0.1], "momentum"), ([0.1, -1.0], "eps")])
def test_wrong_attributes_are_refused(attrs, message):
    with pytest.raises(ValueError, match=f"{message} must be finite"):
        host.tile(GATHER, specs(GATHER, [[4, 6], [4, 6], [4], [6], [6]]), attrs)


@pytest.mark.parametrize("shape", [[2**33, 3], [2, 2**33], [2, 3, 2**33], [2**12, 2**12, 2**12]], ids=str)
def test_tensors_past_32_bit_offsets_use_every_core(shape):
    assert host.tile(ELEMT, specs(ELEMT, elemt_shapes(shape, shape[1:2]))).block_dim == 48


@pytest.mark.parametrize(("channels", "ranks_in_a_copy"), [(2**30 - 1, 2), (2**30 + 2**20, 1)])
def test_a_copy_steps_over_no_more_bytes_than_its_field_holds(channels, ranks_in_a_copy):
    tiling = host.tile(GATHER, specs(GATHER, [[2, channels], [2, channels], [2], [channels], [channels]]))
    assert read_struct("GatherStatsTiling", tiling.data).tileRanks == ranks_in_a_copy


@pytest.mark.parametrize("shape", [[0, 3, 4], [2, 0, 4], [2, 3, 0]], ids=str)
def test_empty_data_has_a_plan(shape):
    assert host.tile(ELEMT, specs(ELEMT, elemt_shapes(shape, shape[1:2]))).block_dim == 1
