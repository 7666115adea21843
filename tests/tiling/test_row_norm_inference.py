"""InferShape, InferDataType and tiling's own checks, as graph and C callers meet them."""

import itertools

import pytest
import torch
from row_norm_calls import BF16, F16, F32

from normkit.aclnn import host

ADA, ADA_GRAD = "NkAdaLayerNorm", "NkAdaLayerNormGrad"
FLOATS = (F32, F16, BF16)


def specs(*shapes):
    return [None if shape is None else (shape, F32) for shape in shapes]


def typed(*dtypes):
    return [None if dtype is None else ([-2], dtype) for dtype in dtypes]


@pytest.mark.parametrize(
    ("x", "scale", "statistics"),
    [
        ([2, 5, 8], [2, 8], [2, 5, 1]),
        ([5, 8], [8], [5, 1]),
        ([-1, -1, 8], [2, 1, 8], [-1, -1, 1]),
        ([2, 5, -1], [-1, 5, 8], [2, 5, 1]),
        ([2, 5, 8], [-2], [2, 5, 1]),
        ([-2], [2, 8], [-2]),
    ],
)
def test_ada_shapes_pass_unknowns_through(x, scale, statistics):
    assert host.infer_shapes(ADA, specs(x, scale, scale, None, [8])) == [x, statistics, statistics]
    assert host.infer_shapes(ADA, specs(x, scale, None, None, None), [1e-5, "rms"]) == [x, [0], statistics]
    backward = specs(x, x, statistics, None, scale, None, [8])
    assert host.infer_shapes(ADA_GRAD, backward) == [x, scale, scale, [0], [8]]
    mask = [False, True, False, True, False]
    assert host.infer_shapes(ADA_GRAD, backward, [1.0, mask]) == [[0], scale, [0], [0], [0]]


@pytest.mark.parametrize(("forward", "grad"), [("", "Grad"), ("V3", "GradV3")])
@pytest.mark.parametrize(
    ("x", "statistics", "parameters"),
    [([2, 5, 8], [2, 1, 1], [8]), ([-1, 5, -1], [-1, 1, 1], [-1]), ([-2], [-2], [-2])],
)
def test_layer_norm_shapes_pass_unknowns_through(forward, grad, x, statistics, parameters):
    axes = [-2, -1]
    assert host.infer_shapes("NkLayerNorm" + forward, specs(x, None, [8]), axes) == [x, *[statistics] * 2]
    backward = specs(x, x, statistics, statistics, None)
    assert host.infer_shapes("NkLayerNorm" + grad, backward, axes) == [x, [0], parameters]


@pytest.mark.parametrize(
    ("op_type", "shapes", "attrs", "message"),
    [
        (ADA, ([8], [8], None, None, None), [], "x must have 2 to 8 axes"),
        (ADA, ([-1, 5, 8], [2, 4, 8], None, None, None), [], r"scale must be \[-1, 8\], \[-1, 1, 8\] or"),
        (ADA, ([2, 5, 8], [2, 8], [2, 1, 8], None, None), [], r"shift must be \[2, 8\] to match scale"),
        (ADA, ([2, 5, 8], [2, 8], None, [7], None), [], r"weight must be \[8\] to match x, got \[7\]"),
        (ADA, ([2, 5, 8], [2, 8], None, None, None), [1e-5, "group"], "norm must be"),
        (ADA_GRAD, ([2, 4, 8], [2, 5, 8], [2, 5, 1], None, [2, 8], None, None), [], "dy must be"),
        (ADA_GRAD, ([5, 8], [5, 8], [5], None, [8], None, None), [], r"rstd must be \[5, 1\]"),
        (ADA_GRAD, ([5, 8], [5, 8], [5, 1], None, [8], None, None), [1.0, [True]], "must have 5 entries"),
        ("NkLayerNormV3", ([5, 8], None, None), [2, 0], "begin_norm_axis must be from -2 to 1"),
        ("NkLayerNorm", ([5, 8], [8], None), [1, 0], r"gamma must be \[5, 8\]"),
        ("NkLayerNormGrad", ([5, 8], [5, 8], [5], [5, 1], None), [1, 1], r"variance must be \[5, 1\]"),
    ],
)
def test_mismatched_shapes_are_refused(op_type, shapes, attrs, message):
    with pytest.raises(ValueError, match=message):
        host.infer_shapes(op_type, specs(*shapes), attrs)


@pytest.mark.parametrize(
    "op_type", [ADA, ADA_GRAD, "NkLayerNorm", "NkLayerNormV3", "NkLayerNormGrad", "NkLayerNormGradV3"]
)
def test_the_dtype_rule_takes_the_listed_combinations_and_no_other(op_type):
    definition = host.op_def(op_type)
    count = len(definition["inputs"])
    columns = [operand["dtypes"] for operand in (*definition["inputs"], *definition["outputs"])]
    listed = {tuple(getattr(torch, name) for name in row) for row in zip(*columns, strict=True)}
    attr_choices = [[1e-5, "layer", 1.0, out] for out in FLOATS] if op_type == ADA else [[]]
    accepted = set()
    for inputs, attrs in itertools.product(itertools.product(FLOATS, repeat=count), attr_choices):
        try:
            accepted.add((*inputs, *host.infer_dtypes(op_type, typed(*inputs), attrs)))
        except ValueError:
            continue
    assert accepted == listed
    for position in range(count):
        with pytest.raises(ValueError, match="got int32"):
            host.infer_dtypes(op_type, typed(*(torch.int32 if i == position else F32 for i in range(count))))


def test_absent_operands_have_float32_gradients():
    assert host.infer_dtypes(ADA, typed(BF16, F32, None, None, F16)) == [BF16, F32, F32]
    assert host.infer_dtypes(ADA_GRAD, typed(F32, BF16, F32, None, F16, None, BF16)) == [
        BF16,
        F16,
        F16,
        F32,
        BF16,
    ]
    assert host.infer_dtypes("NkLayerNormGradV3", typed(BF16, BF16, F32, F32, None)) == [BF16, F32, F32]


GOOD_OUTPUTS = specs([5, 8], [5, 1], [5, 1])


@pytest.mark.parametrize(
    ("shift", "attrs", "outputs", "message"),
    [
        (None, [], specs([5, 7], [5, 1], [5, 1]), r"out must be \[5, 8\], got \[5, 7\]"),
        (None, [], specs([5, 8], None, [5, 1]), "mean is missing"),
        (None, [], [([5, 8], F16), *GOOD_OUTPUTS[1:]], "out must be float32, got float16"),
        (([8], F16), [], GOOD_OUTPUTS, "shift must be float32, got float16"),
        (None, [-1.0], GOOD_OUTPUTS, "epsilon must be finite and not negative"),
        (None, [1e-5, "layer", 1.0, torch.int32], GOOD_OUTPUTS, "out_dtype must be"),
    ],
)
def test_tiling_checks_what_a_c_caller_passes(shift, attrs, outputs, message):
    with pytest.raises(ValueError, match=message):
        host.tile(ADA, [*specs([5, 8], [8]), shift, None, None], attrs, outputs)


def test_tiling_finds_inputs_that_follow_an_absent_one_in_a_graph():
    inputs = [*specs([5, 8], [5, 8], [5, 1], None), ([8], BF16), None, ([8], F16)]
    assert host.tile(ADA_GRAD, inputs, in_graph=True) == host.tile(ADA_GRAD, inputs)
