"""The three SyncBatchNorm operators against PyTorch's batch norm, and at their edges."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import normkit
from normkit import aclnn
from normkit.accuracy import measure_error
from normkit.tools.cases import select_cases, unavoidable_bytes
from support import assert_errors_pass, randn, same_bits

gather_stats = torch.ops.normkit.sync_batch_norm_gather_stats
backward_reduce = torch.ops.normkit.sync_batch_norm_backward_reduce
backward_elemt = torch.ops.normkit.sync_batch_norm_backward_elemt
GATHER, REDUCE, FIRST, LAST, ONE_DTYPE = select_cases(
    [f"sync_batch_norm_{name}" for name in ("gather_stats", "backward_reduce", "backward_elemt")]
)


def counts(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_case_is_right(case, shape, dtype=torch.float32):
    args = case.arguments(shape, dtype)
    assert_errors_pass(case.errors(args, case.run(args)), f"{case.name} {shape} {dtype}")


def test_together_they_are_batch_norm(backend):
    x, dy, weight = randn(9, 5, 7, mean=0.5), randn(9, 5, 7), randn(5)
    running = randn(5), torch.rand(5)
    exact_x, exact_weight = x.double().requires_grad_(), weight.double().requires_grad_()
    exact_running = [t.double() for t in running]
    exact_y = F.batch_norm(exact_x, *exact_running, exact_weight, None, True, 0.3, 1e-3)
    exact_y.backward(dy.double())

    parts = x.split([4, 0, 5])
    sums = [torch.stack([part.pow(power).sum((0, 2)) for part in parts]) for power in (1, 2)]
    mean, invstd, *new_running = gather_stats(*sums, counts(28, 0, 35), *running, 0.3, 1e-3)
    sum_dy = dy.sum((0, 2))
    sum_dy_xmu, grad_weight = backward_reduce(sum_dy, (dy * x).sum((0, 2)), mean, invstd)
    grad_x = backward_elemt(dy, x, mean, invstd, weight, sum_dy / 63, sum_dy_xmu / 63)

    y = (x - mean[:, None]) * (invstd * weight)[:, None]
    results = y, *new_running, grad_weight, grad_x
    for result, exact in zip(
        results, (exact_y, *exact_running, exact_weight.grad, exact_x.grad), strict=True
    ):
        assert measure_error(result, exact).passed


@pytest.mark.parametrize("ranks", [0, 2])
def test_no_sample_leaves_the_running_statistics(backend, dtype, ranks):
    sums, running = torch.zeros(ranks, 3, dtype=dtype), (randn(3, dtype=dtype), randn(3, dtype=dtype))
    mean, invstd, *new_running = gather_stats(sums, sums, counts(*[0] * ranks), *running, 0.1, 0.25)
    assert mean.tolist() == [0, 0, 0]
    assert invstd.tolist() == pytest.approx([2, 2, 2])
    assert same_bits(new_running, running)


def test_one_sample_moves_the_mean_and_leaves_the_variance(backend):
    sums = torch.tensor([[0.0], [3.0]])
    outputs = gather_stats(sums, sums**2, counts(0, 1), torch.ones(1), torch.full((1,), 5.0), 0.5, 0.25)
    assert [output.item() for output in outputs] == pytest.approx([3, 2, 2, 5])


def test_counts_may_add_up_past_int32(backend):
    sums = torch.full((4, 1), 2.0**30)
    outputs = gather_stats(sums, 5 * sums, counts(*[2**30] * 4), torch.zeros(1), torch.zeros(1), 1.0, 0.0)
    assert [output.item() for output in outputs] == pytest.approx([1, 0.5, 1, 4])


def test_a_negative_variance_is_zero_and_nan_stays_in_its_channel(backend):
    sums, squares = torch.tensor([[4.0, 4.0, 4.0]]), torch.tensor([[7.99, math.nan, 16.0]])
    _, invstd, _, variance = gather_stats(sums, squares, counts(2), torch.zeros(3), torch.ones(3), 1.0, 0.25)
    assert invstd.tolist() == pytest.approx([2, math.nan, 4.25**-0.5], nan_ok=True)
    assert variance.tolist() == pytest.approx([0, math.nan, 8], nan_ok=True)


def test_empty_tensors(backend):
    sums, none = torch.zeros(2, 0), torch.zeros(0)
    assert [t.shape for t in gather_stats(sums, sums, counts(1, 2), none, none)] == [(0,)] * 4
    assert [t.shape for t in backward_reduce(none, none, none, none)] == [(0,)] * 2
    for shape in [(0, 3, 4), (2, 0, 4), (2, 3, 0)]:
        assert backward_elemt(randn(*shape), randn(*shape), *[randn(shape[1])] * 5).shape == shape


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 6), (1, 4, 1, 1), (3, 1, 1, 1), (1, 4, 5, 1), (3, 4, 5, 6), (1,) * 4]
)
def test_vectors_may_lie_along_any_run_of_axes(backend, shape):
    dy, x, vectors = randn(3, 4, 5, 6), randn(3, 4, 5, 6), [randn(*shape) for _ in range(5)]
    mean, invstd, weight, mean_dy, mean_dy_xmu = (vector.double() for vector in vectors)
    exact = (dy - mean_dy - (x - mean) * invstd**2 * mean_dy_xmu) * invstd * weight
    assert measure_error(backward_elemt(dy, x, *vectors), exact).passed


@pytest.mark.parametrize("shape", [(3, 5, 7), (3, 5, 2, 7), (3, 5, 2, 3, 4)])
def test_channels_last_data_reaches_the_kernel_where_it_lies(monkeypatch, shape):
    launched = []
    run_on_sim = aclnn.run_on_sim
    monkeypatch.setattr(aclnn, "run_on_sim", lambda *args: (launched.append(args), run_on_sim(*args)))
    args = LAST.arguments(shape, torch.bfloat16)
    with normkit.use_backend("sim"):
        (grad_input,) = LAST.run(args)
    ((_, inputs, _, outputs),) = launched
    for given, seen in zip((*args, grad_input), (*inputs, *outputs), strict=True):
        assert seen.is_contiguous()
        assert (seen.data_ptr(), seen.numel()) == (given.data_ptr(), given.numel())
    assert grad_input.stride() == args[1].stride()


def test_channels_last_is_at_home_in_pytorch(backend):
    dy, *others = LAST.arguments((3, 5, 2, 7), torch.float32)
    args = dy.contiguous().requires_grad_(), *others
    checks = ["test_schema", "test_faketensor"] + ["test_aot_dispatch_dynamic"] * (backend == "cpu")
    torch.library.opcheck(backward_elemt, args, test_utils=checks)
    grad_input = backward_elemt(*args)
    assert grad_input.is_contiguous(memory_format=torch.channels_last)
    assert_errors_pass(LAST.errors(args, [grad_input]))
    assert grad_input.mul_(2).requires_grad


@pytest.mark.parametrize("case", [FIRST, LAST], ids=["first", "last"])
def test_nan_stays_in_its_channel(backend, case):
    args = case.arguments((500, 11, 3), torch.float32)
    args[3][4] = math.nan
    assert torch.equal(case.run(args)[0].isnan(), (torch.arange(11) == 4)[:, None].expand(500, 11, 3))


# fmt: off
SHAPES = [
    (1, 1), (40000, 1), (30001, 3), (2500, 100), (700, 301), (3, 9001),  # rows joined, packed and sliced
    (9000, 3, 3), (2000, 16, 4), (90, 504, 2), (90, 505, 2), (2, 4000, 49),  # planes spread in groups
    (1, 500, 255), (2, 150, 641), (20, 7, 1025), (1, 2, 100001), (3, 1, 256), (3, 1, 257),  # long planes
]
# fmt: on


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_way_to_lay_out_the_factors(shape):
    with normkit.use_backend("sim"):
        assert_case_is_right(FIRST, shape, torch.bfloat16 if shape[0] % 2 else torch.float32)


def test_random_shapes():
    draw = random.Random(0)
    with normkit.use_backend("sim"):
        for _ in range(40):
            sizes = [round(math.exp(draw.uniform(0, 8))) for _ in range(2)]
            sizes.append(max(1, draw.randrange(200_000) // math.prod(sizes)))
            draw.shuffle(sizes)
            if math.prod(sizes) < 400_000:
                dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])
                assert_case_is_right(draw.choice([FIRST, LAST, ONE_DTYPE]), tuple(sizes), dtype)


@pytest.mark.parametrize(
    ("case", "shape"),
    [(GATHER, (1, 1)), (GATHER, (1000, 5)), (GATHER, (17, 30000)), (REDUCE, (1,)), (REDUCE, (400_001,))],
    ids=lambda value: getattr(value, "variant", str(value)),
)
def test_many_ranks_and_many_tiles_a_core(case, shape):
    with normkit.use_backend("sim"):
        assert_case_is_right(case, shape)


@pytest.mark.parametrize("case", [FIRST, LAST], ids=["first", "last"])
def test_the_data_moves_once(case):
    args = case.arguments((32, 256, 7, 7), torch.bfloat16)
    with normkit.simulate() as run:
        outputs = case.run(args)
    (launch,) = run.launches
    assert launch.gm_bytes < 1.15 * unavoidable_bytes(args, outputs)
    assert launch.workspace_bytes == 0


def test_a_c_caller_may_update_the_running_statistics_in_place():
    *inputs, momentum, eps = GATHER.arguments((3, 30000), torch.float32)
    with normkit.use_backend("sim"):
        expected = gather_stats(*inputs, momentum, eps)
    outputs = torch.empty(30000), torch.empty(30000), *inputs[3:]
    aclnn.run_on_sim("NkSyncBatchNormGatherStats", inputs, [momentum, eps], outputs)
    assert same_bits(outputs, expected)


@pytest.mark.parametrize(
    ("case", "index", "value", "error", "message"),
    [
        (GATHER, 0, torch.zeros(3), ValueError, r"total_sum must be \[ranks, channels\], got \[3\]"),
        (GATHER, 1, torch.zeros(2, 4), ValueError, r"total_square_sum must be \[2, 3\]"),
        (GATHER, 2, torch.zeros(2), TypeError, "sample_count must be torch.int32, got torch.float32"),
        (GATHER, 2, counts(1), ValueError, r"sample_count must be \[2\]"),
        (GATHER, 3, torch.zeros(3).half(), TypeError, "mean must be torch.float32"),
        (GATHER, 4, torch.zeros(4), ValueError, r"variance must be \[3\]"),
        (GATHER, 5, math.nan, ValueError, "momentum must be finite"),
        (GATHER, 6, -1.0, ValueError, "eps must be finite and not negative"),
        (REDUCE, 2, torch.zeros(3), ValueError, r"mean must be \[2, 3\] to match sum_dy"),
        (REDUCE, 3, torch.zeros(2, 3).half(), TypeError, "invert_std must be torch.float32"),
        (FIRST, 1, torch.zeros(2, 3).half(), TypeError, "save_input must be torch.float32"),
        (FIRST, 2, torch.zeros(2), ValueError, "mean must be as long as axis 1"),
        (FIRST, 2, torch.zeros(3).half(), TypeError, "mean must be torch.float32"),
        (FIRST, 4, torch.zeros(1, 3), ValueError, r"weight must be \[3\] to match mean"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(case, index, value, error, message):
    args = list(case.arguments((2, 3), torch.float32))
    args[index] = value
    with pytest.raises(error, match=message):
        case.run(args)
