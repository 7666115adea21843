"""What instructions compute and which bytes they touch, against NumPy, PyTorch and CANN's documents."""

import struct

import numpy as np
import pytest
import torch

import normkit
from normkit.aclnn import KernelFault, use_soc

IMAGE_BYTES = 32768
DST, SRC0, SRC1 = 0, 16384, 24576
OPS = (
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "MulAddDst", "FusedMulAdd", "Adds", "Muls", "Maxs", "Mins"),
    *("Axpy", "Abs", "Relu", "Sqrt", "Exp", "Ln", "Rsqrt", "Reciprocal", "Copy", "Duplicate", "Brcb"),
    *("BlockReduceSum", "BlockReduceMax", "BlockReduceMin", "WholeReduceSum", "WholeReduceMax"),
    *("WholeReduceMin", "ReduceSum", "Narrow", "Widen", "ToBf16", "FromBf16", "ToInt", "FromInt", "DataCopy"),
)
MODES = ("NONE", "RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", "ODD")
SCALAR = 0.75
A2, A950 = "Ascend910B1", "Ascend950PR_9579"
EXACT = {
    "Add": lambda d, a, b: a + b,
    "Sub": lambda d, a, b: a - b,
    "Mul": lambda d, a, b: a * b,
    "Max": lambda d, a, b: np.maximum(a, b),
    "Min": lambda d, a, b: np.minimum(a, b),
    "MulAddDst": lambda d, a, b: a * b + d,
    "FusedMulAdd": lambda d, a, b: a * d + b,
    "Adds": lambda d, a, b: a + SCALAR,
    "Muls": lambda d, a, b: a * SCALAR,
    "Maxs": lambda d, a, b: np.maximum(a, SCALAR),
    "Mins": lambda d, a, b: np.minimum(a, SCALAR),
    "Axpy": lambda d, a, b: a * SCALAR + d,
    "Abs": lambda d, a, b: np.abs(a),
    "Relu": lambda d, a, b: np.maximum(a, 0),
    "Copy": lambda d, a, b: a,
    "Duplicate": lambda d, a, b: SCALAR,
}
FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float16])


@pytest.fixture(scope="module")
def execute(machine):
    def run(op, image, *, at=(DST, SRC0, SRC1), block=(1, 1, 1), repeat=(8, 8, 8), count=-1, **more):
        lanes = more.get("lanes", range(256 // image.itemsize))
        bits = sum(1 << int(lane) for lane in lanes)
        fields = (OPS.index(op), more.get("is_half", image.itemsize == 2), *at, *block, *repeat, count)
        flags = (more.get("repeats", 1), more.get("counter", False), more.get("mode", 0))
        tiling = struct.pack("15q2Qd", *fields, *flags, bits % 2**64, bits >> 64, SCALAR)
        after = torch.empty(IMAGE_BYTES, dtype=torch.uint8)
        machine.launch("Execute", {"before": torch.from_numpy(image)}, {"after": after}, tiling=tiling)
        return after.numpy().view(image.dtype)

    return run


def random_image(rng, dtype):
    return rng.standard_normal(IMAGE_BYTES // np.dtype(dtype).itemsize).astype(dtype)


def image_with(*sources):
    image = np.zeros(IMAGE_BYTES // sources[0].itemsize, sources[0].dtype)
    for address, values in zip((SRC0, SRC1), sources, strict=False):
        image[address // image.itemsize :][: len(values)] = values
    return image


def index_of(image, address, block_stride, repeat_stride, repeat, lane):
    per_block = 32 // image.itemsize
    block = repeat * repeat_stride + lane // per_block * block_stride
    return address // image.itemsize + block * per_block + lane % per_block


def random_lanes(rng, width):
    return (
        np.arange(rng.integers(1, width + 1)) if rng.integers(2) else np.flatnonzero(rng.random(width) < 0.2)
    )


def tree_sum(values):
    while values.shape[-1] > 1:
        values = values[..., 0::2] + values[..., 1::2]
    return values[..., 0]


@FLOATS
@pytest.mark.parametrize("op", EXACT)
def test_elementwise_lanes_follow_mask_and_strides(execute, op, dtype):
    rng = np.random.default_rng(OPS.index(op))
    for form in ("mask",) * 4 + (() if op in ("Copy", "Duplicate") else ("count", "counter")):
        image = random_image(rng, dtype)
        width, repeats = 256 // image.itemsize, rng.integers(1, 9)
        dst_block = rng.integers(1, 4)
        block = (dst_block, *rng.integers(0, 3, 2))
        repeat = (8 * dst_block + rng.integers(3), *rng.integers(0, 12, 2))
        if form == "mask":
            lanes, count = random_lanes(rng, width), -1
            rows, columns = (axis.ravel() for axis in np.meshgrid(range(repeats), lanes))
        else:
            lanes, count = (), rng.integers(1, repeats * width)
            rows, columns = np.divmod(np.arange(count), width)
        if form == "count":
            block, repeat = (1, 1, 1), (8, 8, 8)
        indices = [
            index_of(image, *o, rows, columns) for o in zip((DST, SRC0, SRC1), block, repeat, strict=True)
        ]
        expected = image.copy()
        expected[indices[0]] = EXACT[op](*(image[index] for index in indices))
        shape = {"block": block, "repeat": repeat, "repeats": repeats, "count": count, "lanes": lanes}
        np.testing.assert_array_equal(execute(op, image, counter=form == "counter", **shape), expected)


def test_a_zero_repeat_stride_accumulates_through_src1(execute):
    image = random_image(np.random.default_rng(0), np.float32)
    expected = image[:64].copy()
    for row in image[SRC0 // 4 :][: 5 * 64].reshape(5, 64):
        expected += row
    after = execute("Add", image, at=(DST, SRC0, DST), repeat=(0, 8, 0), repeats=5)
    np.testing.assert_array_equal(after[:64], expected)


@pytest.mark.parametrize("op", ["Max", "Min", "Maxs", "Relu", "BlockReduceMax", "WholeReduceMin"])
def test_nan_wins_comparisons(execute, op):
    assert np.isnan(execute(op, image_with(np.float32([np.nan, 1]), np.float32([1, 1])))[0])


@FLOATS
@pytest.mark.parametrize("op", OPS[23:29])
@pytest.mark.parametrize("soc", [A2, A950])
def test_reductions_add_neighbours_and_only_the_950_writes_masked_blocks(execute, op, dtype, soc):
    rng = np.random.default_rng(OPS.index(op))
    fold, identity = {"Sum": (tree_sum, 0), "Max": (np.max, -np.inf), "Min": (np.min, np.inf)}[op[-3:]]
    for _ in range(6):
        image = random_image(rng, dtype)
        width, results = 256 // image.itemsize, 8 if op.startswith("Block") else 1
        lanes = random_lanes(rng, width)
        repeats, dst_stride, block, stride = (
            rng.integers(*span) for span in ((1, 9), (1, 4), (0, 3), (0, 12))
        )
        expected = image.copy()
        for repeat in range(repeats):
            values = np.full(width, identity, dtype)
            values[lanes] = image[index_of(image, SRC0, block, stride, repeat, lanes)]
            for group in range(results) if soc == A950 else set(lanes * results // width):
                expected[repeat * dst_stride * results + group] = fold(values.reshape(results, -1)[group])
        strides = {"block": (1, block, 1), "repeat": (dst_stride, stride, 8)}
        with use_soc(soc):
            found = execute(op, image, lanes=lanes, repeats=repeats, mode=2, **strides)
        np.testing.assert_array_equal(found, expected)


def test_whole_reduce_max_lays_out_value_and_first_index(execute):
    image, five = image_with(np.float32([1, 2, 5, 5])), np.float32(5).view(np.int32)
    laid_out = [list(execute("WholeReduceMax", image, mode=mode).view(np.int32)[:2]) for mode in range(4)]
    assert laid_out == [[five, 2], [2, five], [five, 0], [2, 0]]


def test_reduce_sum_adds_repeats_in_turn_by_count_and_as_a_tree_by_mask(execute):
    image = random_image(np.random.default_rng(1), np.float32)
    sums = tree_sum(image[: 128 * 64].reshape(128, 64))
    in_turn, as_tree = np.cumsum(sums[:100], dtype=np.float32)[-1], tree_sum(np.pad(sums[:100], (0, 28)))
    assert in_turn != as_tree
    at = (32000, 0, 30016)
    assert execute("ReduceSum", image, at=at, count=6400)[8000] == in_turn
    assert execute("ReduceSum", image, at=at, repeats=100)[8000] == as_tree


@FLOATS
def test_brcb_fills_a_block_from_each_element(execute, dtype):
    image = random_image(np.random.default_rng(2), dtype)
    expected = image.copy()
    blocks = expected.reshape(-1, 32 // image.itemsize)
    for element in range(24):
        blocks[element // 8 * 17 + element % 8 * 2] = image[SRC0 // image.itemsize + element]
    np.testing.assert_array_equal(
        execute("Brcb", image, block=(2, 1, 1), repeat=(17, 8, 8), repeats=3), expected
    )


def test_local_copy_takes_gaps_in_blocks(execute):
    image = random_image(np.random.default_rng(3), np.float32)
    expected = image.copy()
    expected[: 3 * 24].reshape(3, 24)[:, :16] = image[SRC0 // 4 :][: 3 * 48].reshape(3, 48)[:, :16]
    np.testing.assert_array_equal(execute("DataCopy", image, count=2, repeats=3, repeat=(1, 4, 0)), expected)


@pytest.mark.parametrize(
    ("op", "formula"), [("Div", np.divide), ("Sqrt", np.sqrt), ("Exp", np.exp), ("Ln", np.log)]
)
def test_division_and_functions_are_one_place_off(execute, op, formula):
    operands = np.random.default_rng(4).uniform(0.1, 20, (formula.nin, 2048)).astype(np.float32)
    nearest = formula(*operands.astype(np.float64)).astype(np.float32)
    places = execute(op, image_with(*operands), count=2048)[:2048].view(np.int32) - nearest.view(np.int32)
    assert set(places) - {0} == {-1, 1}
    assert np.mean(places == 0) < 0.01


def test_exact_and_special_results_are_not_disturbed(execute):
    image = image_with(np.float32([6, 1, 0, -np.inf, -1]), np.float32([3, 0, 0, 1, 1]))
    np.testing.assert_array_equal(execute("Div", image)[:5], [2, np.inf, np.nan, -np.inf, -1])
    np.testing.assert_array_equal(execute("Exp", image)[2:4], [1, 0])
    np.testing.assert_array_equal(execute("Sqrt", image)[1:5], [1, 0, np.nan, np.nan])


@pytest.mark.parametrize(
    ("op", "inputs", "printed"),  # the samples on CANN's pages for these calls
    [
        ("Rsqrt", [0.8335, 2.2, 2.672, 2.312, 5.36], [1.094, 0.676, 0.6113, 0.6562, 0.4316]),
        ("Reciprocal", [-7.152, -7.24, 1.771, -1.339, 4.473], [-0.1396, -0.1382, 0.5645, -0.748, 0.2231]),
    ],
)
def test_estimates_are_as_coarse_as_the_chips(execute, op, inputs, printed):
    np.testing.assert_array_equal(execute(op, image_with(np.float16(inputs)))[:5], np.float16(printed))
    x = np.geomspace(1e-3, 1e3, 2048, dtype=np.float32)
    error = np.abs(execute(op, image_with(x), count=2048)[:2048] * (x if op == "Reciprocal" else x**0.5) - 1)
    assert 2e-3 < error.max() < 4e-3


def test_subnormals_are_kept_though_the_caller_flushes_them(execute):
    tiny = np.float32([1e-40])
    assert torch.set_flush_denormal(True)
    try:
        doubled = execute("Add", image_with(tiny, tiny))[:1]
        caller_still_flushes = (tiny + tiny).view(np.int32) == 0
    finally:
        torch.set_flush_denormal(False)
    assert doubled == 2 * tiny
    assert caller_still_flushes


def test_multiply_add_rounds_twice_unless_fused(execute):
    near_one = np.float32([1 + 2**-12])
    image = image_with(near_one, near_one)
    image[0] = -1
    assert execute("MulAddDst", image)[0] == 2**-11
    with normkit.simulate(fuse_multiply_add=True):
        assert execute("MulAddDst", image)[0] == 2**-11 + 2**-24


@pytest.mark.parametrize(("op", "dtype"), [("Widen", torch.float16), ("FromBf16", torch.bfloat16)])
def test_every_16_bit_value_widens_as_in_pytorch(execute, op, dtype):
    for codes in np.arange(65536, dtype=np.uint16).view(np.int16).reshape(-1, 4096):
        widened = execute(op, image_with(codes), count=4096).view(np.float32)[:4096]
        np.testing.assert_array_equal(widened, torch.from_numpy(codes).view(dtype).float())


@pytest.mark.parametrize(
    ("op", "dtype", "mode"),
    [*(("Narrow", torch.float16, m) for m in MODES), *(("ToBf16", torch.bfloat16, m) for m in MODES[1:-1])],
)
def test_narrowing_picks_the_neighbour_that_its_mode_names(execute, op, dtype, mode):
    rng = np.random.default_rng(5)
    infinity = torch.tensor(np.inf, dtype=dtype).view(torch.int16).item()
    codes = torch.tensor([0, 1, infinity - 2, *rng.integers(0, infinity - 1, 4093)], dtype=torch.int16)
    low, high = codes.view(dtype).double(), (codes + 1).view(dtype).double()
    part = torch.tensor(rng.choice([0, 0.25, 0.5, 0.75], 4096))
    sign = torch.tensor(rng.choice([-1, 1], 4096))
    to_even = (part > 0.5) | ((part == 0.5) & (codes % 2 == 1))
    goes_up = {
        "FLOOR": sign < 0,
        "CEIL": sign > 0,
        "ROUND": part >= 0.5,
        "TRUNC": part < 0,
        "ODD": codes % 2 == 0,
    }
    expected = sign * torch.where(goes_up.get(mode, to_even) & (part > 0), high, low)
    image = image_with((sign * (low + part * (high - low))).float().numpy())
    after = execute(op, image, count=4096, mode=MODES.index(mode), is_half=True)
    assert torch.equal(torch.from_numpy(after).view(dtype)[:4096].double(), expected)


@pytest.mark.parametrize(("op", "dtype"), [("Narrow", torch.float16), ("ToBf16", torch.bfloat16)])
def test_narrowing_overflows_and_keeps_nan_as_pytorch_does(execute, op, dtype):
    x = torch.tensor([65519.9, 65520, -7e4, 3.4e38, np.inf, -np.inf, np.nan, 2**-25, 2**-24 * 0.51, -0.0])
    after = execute(op, image_with(x.numpy()), count=len(x), mode=1, is_half=True)
    torch.testing.assert_close(
        torch.from_numpy(after).view(dtype)[: len(x)], x.to(dtype), rtol=0, atol=0, equal_nan=True
    )


def test_integer_casts_round_and_saturate(execute):
    image = image_with(np.float32([2.5, -2.5, 3.5, 1e10]))
    rounded = {
        m: list(execute("ToInt", image, count=4, mode=MODES.index(m)).view(np.int32)[:4]) for m in MODES[1:6]
    }
    most = 2**31 - 1
    assert rounded == {
        "RINT": [2, -2, 4, most],
        "FLOOR": [2, -3, 3, most],
        "CEIL": [3, -2, 4, most],
        "ROUND": [3, -3, 4, most],
        "TRUNC": [2, -2, 3, most],
    }
    odd = image_with(np.int32([2**24 + 1, -(2**24) - 1]))
    assert list(execute("FromInt", odd, count=2, mode=3).view(np.float32)[:2]) == [2**24 + 2, -(2**24)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ((1, 3, 0, 0, True, 0, 0), [1, 2, 3, 1, 1, 1, 1, 1]),  # with no padding asked for, isPad is ignored
        ((1, 3, 0, 0, True, 2, 1), [9, 9, 1, 2, 3, 9, 9, 9]),
        ((2, 2, 4, 1, False, 0, 0), [1, 2, *[1] * 6, *[-1] * 8, 4, 5, *[4] * 6]),
        ((1, 8, 0, 0, True, 0, 1), [*range(1, 9), *[9] * 8]),
        ((0, 8, 0, 0, True, 0, 1), []),
    ],
)
def test_padding_bytes(machine, fields, expected):
    padded = torch.empty(64)
    machine.launch(
        "Pad", {"source": torch.arange(1.0, 17)}, {"padded": padded}, tiling=struct.pack("7i", *fields)
    )
    assert padded.tolist() == expected + [-1] * (64 - len(expected))


def test_atomic_adds_round_at_each_step(machine):
    addend, total = torch.linspace(-3, 3, 16).bfloat16(), torch.ones(16).bfloat16()
    expected = total.clone()
    for _ in range(48):
        expected += addend
    machine.launch("AddOnEveryCore", {"addend": addend}, {"sum": total}, cores=48, in_place=["sum"])
    assert torch.equal(total, expected)


@pytest.mark.parametrize(
    ("op", "empty"),
    [
        ("Add", {"count": 0}),
        ("ReduceSum", {"count": 0}),
        ("Brcb", {"repeats": 0}),
        ("BlockReduceSum", {"lanes": ()}),
    ],
)
def test_an_empty_instruction_does_nothing_on_a2_and_is_a_fault_on_the_950(execute, op, empty):
    image = random_image(np.random.default_rng(0), np.float32)
    np.testing.assert_array_equal(execute(op, image, **empty), image)
    with use_soc(A950), pytest.raises(KernelFault, match="may not take as a no-op"):
        execute(op, image, **empty)


@pytest.mark.parametrize(
    ("op", "dtype", "a", "b", "kept", "flushed"),
    [
        ("Div", np.float32, 2.0**-130, 2.0**-20, 2.0**-110, 0),
        ("Div", np.float32, 2.0**-20, 2.0**-130, 2.0**110, np.inf),
        ("Div", np.float32, 2.0**-100, 2.0**30, 2.0**-130, 0),
        ("Sqrt", np.float32, 2.0**-130, 0, 2.0**-65, 0),
        ("Sqrt", np.float16, 2.0**-20, 0, 2.0**-10, 0),
        ("Rsqrt", np.float32, 2.0**-130, 0, 2.0**65, np.inf),
        ("Reciprocal", np.float32, 2.0**127, 0, 2.0**-127, 0),
        ("Exp", np.float32, -90, 0, np.exp(-90), 0),
        ("Ln", np.float32, 2.0**-130, 0, -130 * np.log(2), -np.inf),
        ("Mul", np.float32, 2.0**-130, 2, 2.0**-129, 2.0**-129),
    ],
)
def test_the_950_flushes_subnormals_in_six_functions(execute, op, dtype, a, b, kept, flushed):
    image = image_with(dtype([a]), dtype([b]))
    assert execute(op, image, count=1)[0] == pytest.approx(kept, rel=1e-5, abs=0)
    with use_soc(A950):
        assert execute(op, image, count=1)[0] == flushed
