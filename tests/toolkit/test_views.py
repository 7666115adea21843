"""The `views` attribute and the other rules of the four operators that have it, as a C caller meets them."""

import itertools
import random

import pytest
import torch

from both_paths import DTYPES, Draws, norm_rope, row_norm, spoilt
from normkit import aclnn
from normkit.aclnn import host
from normkit.aclnn.views import Span, as_views
from normkit.ops import OPERATORS
from normkit.tools.cases import CASES

F32 = torch.float32
WITH_VIEWS = [operator for operator in OPERATORS if operator.name.startswith(("row_norm", "norm_rope"))]
ROW_NORM_ATTRS = [1e-5, "rms", 1.0, None]
OTHERS_AS_THEY_ARE = [0] * 6


def run_row_norm(span, views, shape):
    outputs = [torch.empty(shape), torch.empty(0), torch.empty(0), torch.empty(*shape[:-1], 1)]
    aclnn.run_on_sim("NkRowNorm", [span, *[None] * 6], [*ROW_NORM_ATTRS, views], outputs)
    return outputs[0]


def test_a_view_is_read_in_place_and_a_strided_tensor_without_one_is_copied():
    memory = torch.randn(4 * 24)
    view = memory.as_strided((2, 3, 8), (8, 24, 1))
    expected = torch.nn.functional.rms_norm(view, (8,), eps=1e-5)
    for span, views in (
        (memory[:64], [3, 2, 3, 8, 8, 24, 1, *OTHERS_AS_THEY_ARE]),
        (view, [0] * 7),
    ):
        torch.testing.assert_close(run_row_norm(span, views, (2, 3, 8)), expected)


@pytest.mark.parametrize(
    ("views", "reason"),
    [
        ([2, 3, 8, 9, 1, *OTHERS_AS_THEY_ARE], r"must lie inside the tensor \[24\]"),
        ([2, 3, 8, 2**62, 1, *OTHERS_AS_THEY_ARE], "must lie inside"),
        ([2, 3, 8, 2**62 - 1, 2**60, *OTHERS_AS_THEY_ARE], "must lie inside"),
        ([2, 3, 8, -8, 1, *OTHERS_AS_THEY_ARE], "no negative stride"),
        ([2, -1, 8, 8, 1, *OTHERS_AS_THEY_ARE], "no negative size"),
        ([2, 2**40, 2**40, 0, 0, *OTHERS_AS_THEY_ARE], r"at most 2\^48"),
        ([2, 3, 8, 1, 3, *OTHERS_AS_THEY_ARE], "x cannot be read in place"),
        ([2, 3, 8, 8, 0, *OTHERS_AS_THEY_ARE], "x cannot be read in place"),
        ([2, 3, 8, 8, 1, 2, 3, 8, 8, 1, 0, 0, 0, 0, 0], "0 for y, which is absent"),
        ([2, 3, 8, 8, 1], "has none for y"),
        ([2, 3, 8, 8], "ends within the entry for x"),
        ([2, 3, 8, 8, 1, *OTHERS_AS_THEY_ARE, 0], "must end after the last"),
        ([-1, *OTHERS_AS_THEY_ARE], "0 to 8 axes"),
        ([2**63 - 1, *OTHERS_AS_THEY_ARE], "0 to 8 axes"),
    ],
)
def test_a_wrong_view_is_refused(views, reason):
    with pytest.raises(ValueError, match=reason):
        run_row_norm(torch.ones(24), views, (3, 8))


def test_a_stride_that_is_never_taken_may_be_anything():
    x = torch.randn(8)
    out = run_row_norm(x, [2, 1, 8, 2**63 - 1, 1, *OTHERS_AS_THEY_ARE], (1, 8))
    torch.testing.assert_close(out[0], torch.nn.functional.rms_norm(x, (8,), eps=1e-5))


@pytest.mark.parametrize("make_call", [row_norm, norm_rope], ids=lambda function: function.__name__)
def test_the_launcher_makes_a_view_of_just_what_tiling_takes_as_one(make_call):
    def takes(viewed):
        views = []
        for name, t in inputs.items():
            views += [t.dim(), *t.shape, *t.stride()] if name in viewed else [0]
        specs = [
            None if t is None else ([Span(t).elements] if name in viewed else t.shape, t.dtype)
            for name, t in inputs.items()
        ]
        try:
            return host.tile(operator.op_type, specs, [*attrs.values(), views]) is not None
        except ValueError as refusal:
            if "cannot be read in place" not in str(refusal):
                raise
            return False

    operator = next(operator for operator in WITH_VIEWS if operator.name == make_call.__name__)
    left_to_cann = 0
    for seed in range(100):
        named = list(zip(operator.names, make_call(Draws(seed, "cpu"))[1], strict=True))
        inputs, attrs = dict(named[: operator.input_count]), dict(named[operator.input_count :])
        chosen = {
            name
            for name, t in zip(inputs, as_views(operator.op_type, inputs, attrs)[0], strict=True)
            if isinstance(t, Span)
        }
        assert takes(chosen), seed
        for name in inputs.keys() - chosen:
            if inputs[name] is not None and not inputs[name].is_contiguous():
                left_to_cann += 1
                assert not takes({*chosen, name}), (seed, name)
    assert left_to_cann > 10


@pytest.mark.parametrize("operator", WITH_VIEWS, ids=lambda operator: operator.name)
def test_inference_and_the_fake_kernel_agree_on_spoilt_calls(operator):
    def inferred(arguments):
        specs = [None if t is None else (t.shape, t.dtype) for t in arguments[:count]]
        call = operator.op_type, specs, arguments[count:]
        return list(zip(host.infer_shapes(*call), host.infer_dtypes(*call), strict=True))

    def allocated(arguments):
        return [(list(t.shape), t.dtype) for t in operator.allocate(*arguments)]

    def answer(function, arguments):
        try:
            return function(arguments)
        except (TypeError, ValueError):
            return "refused"

    cases, count, answers = [case for case in CASES if case.operator is operator], operator.input_count, []
    for seed in range(300):
        draw = random.Random(seed)
        arguments = list(draw.choice(cases).arguments((2, 3, 4, 8), torch.bfloat16, "meta"))
        position = draw.randrange(len(arguments))
        if position < count and operator.declaration.inputs[position].optional and draw.random() < 0.5:
            arguments[position] = None if arguments[position] is not None else arguments[0]
        elif arguments[position] is not None and not isinstance(arguments[position], float):
            arguments[position] = spoilt(arguments[position], draw)
        # Python alone takes float64, and heads of no channels. To CANN alone, [-1] is the empty list.
        if (
            any(getattr(value, "dtype", value) is torch.float64 for value in arguments)
            or not arguments[0].numel()
            or [-1] in arguments[count:]
        ):
            continue
        answers.append(answer(inferred, arguments))
        assert answers[-1] == answer(allocated, arguments), seed
    assert 30 < answers.count("refused") < len(answers) - 30


@pytest.mark.parametrize(
    ("op_type", "shapes", "attrs", "expected"),
    [
        (
            "NkRowNorm",
            [[-1, -1, 8], [2, -1, 8], [2, 1, 1], [-1, 1, -1], None, [8], None],
            [],
            [[-1, -1, 8]] * 2 + [[-1, -1, 1]] * 2,
        ),
        ("NkRowNorm", [[-2], None, None, [2, 1, 8], None, [8], None], [], [[-2], [0], [-2], [-2]]),
        (
            "NkNormRope",
            [[-1, 4, -1], [-1, 1, 4], [3, 1, 4], [32], None],
            [1e-6, "rms", True, -1, True],
            [[-1, 4, -1], [0], [-1, 1, 1]],
        ),
        ("NkNormRope", [[-2], [3, 1, 4], [-2], [32], None], [1e-6, "rms", True, 8, True], [[-2], [0], [-2]]),
        (
            "NkNormRopeGrad",
            [[-1, -1, 8], [-2], [-2], [-2], [-2], None, None],
            [True, -1, True, F32],
            [[-1, -1, 8], [0], [-1]],
        ),
    ],
)
def test_unknown_sizes_and_ranks_pass_through(op_type, shapes, attrs, expected):
    assert host.infer_shapes(op_type, [shape and (shape, F32) for shape in shapes], attrs) == expected


@pytest.mark.parametrize("operator", WITH_VIEWS, ids=lambda operator: operator.name)
def test_the_op_def_lists_every_mix_of_the_operands_that_aclnn_looks_at(operator):
    definition = host.op_def(operator.op_type)
    ports = {port["name"]: port["dtypes"] for port in (*definition["inputs"], *definition["outputs"])}
    free = {"row_norm": ("x", "out"), "row_norm_grad": ("grad", "pd_x"), "norm_rope": ("x", "cos")}
    listed = set(zip(*(ports[name] for name in free.get(operator.name, ("grad", "cos"))), strict=True))
    assert listed == set(itertools.product([str(dtype).removeprefix("torch.") for dtype in DTYPES], repeat=2))
    assert len(ports["x"]) < 600
