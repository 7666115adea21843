"""And, Or, the shifts, Gather and GatherMask, against NumPy and the examples in CANN's manual."""

import struct

import numpy as np
import pytest
import torch

from normkit.aclnn import KernelFault
from normkit.tools.simulation import record

IMAGE_BYTES = 32768
DST, SRC0, SRC1 = 0, 16384, 24576
OPS = ("And", "Or", "ShiftLeft", "ShiftRight", "RoundRight", "Gather", "BuiltInPattern", "OwnPattern")
TYPES = (np.int16, np.uint16, np.int32, np.uint32)
WIDTHS = pytest.mark.parametrize("dtype", [np.uint16, np.uint32])


@pytest.fixture(scope="module")
def execute(machine):
    def run(op, src0, src1=None, *, dst=DST, block=1, repeat=(8, 8, 8), count=-1, scalar=0, **more):
        """Returns the image from dst on, which was all zeros."""
        image = np.zeros(IMAGE_BYTES, np.uint8)
        for address, values in ((SRC0, src0), (SRC1, src0[:0] if src1 is None else src1)):
            image[address:][: values.nbytes] = values.view(np.uint8)
        bits = sum(1 << int(lane) for lane in more.get("lanes", range(256 // src0.itemsize)))
        fields = (OPS.index(op), 2 + TYPES.index(src0.dtype), dst, SRC0, SRC1, 1, block, 1, *repeat, count)
        flags = (more.get("repeats", 1), more.get("counter", False), scalar)
        tiling = struct.pack("15q2Qd", *fields, *flags, bits % 2**64, bits >> 64, 0)
        after = torch.empty(IMAGE_BYTES, dtype=torch.uint8)
        machine.launch("Execute", {"before": torch.from_numpy(image)}, {"after": after}, tiling=tiling)
        return after.numpy()[dst:].view(src0.dtype)

    return run


def random_bits(dtype, count, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def test_and_and_or(execute):
    a, b = random_bits(np.uint16, 300), random_bits(np.uint16, 300, seed=1)
    assert execute("And", a, b, count=299)[:300].tolist() == [*(a & b)[:299], 0]
    assert execute("Or", a, b, count=299)[:300].tolist() == [*(a | b)[:299], 0]


@WIDTHS
def test_unsigned_shifts_fill_with_zeros(execute, dtype):
    a = random_bits(dtype, 200)
    width = 8 * a.itemsize
    for by in (0, 1, width // 2, width):
        left, right = (execute(op, a, count=200, scalar=by)[:200] for op in ("ShiftLeft", "ShiftRight"))
        assert left.tolist() == [(value << by) % 2**width for value in a.tolist()]
        assert right.tolist() == [value >> by for value in a.tolist()]


@pytest.mark.parametrize(
    ("op", "value", "by", "expected"),
    [
        ("ShiftLeft", 0b1010101010101010, 1, 0b1101010101010100),
        ("ShiftLeft", 0b1010101010101010, 3, 0b1101010101010000),
        ("ShiftRight", 0b1010101010101010, 3, 0b1111010101010101),
        ("RoundRight", 17, 5, 1),
        ("RoundRight", 15, 5, 0),
    ],
)
def test_signed_shifts_give_the_manuals_examples(execute, op, value, by, expected):
    a = np.array([value], np.uint16).view(np.int16)
    assert execute(op, a, count=1, scalar=by).view(np.uint16)[0] == expected


@WIDTHS
def test_gather_reads_at_byte_offsets(execute, dtype):
    a = random_bits(dtype, 1000)
    index = np.random.default_rng(0).integers(0, 997, 384)
    offsets = (index * a.itemsize).astype(np.uint32)
    picked = a[index + 3]
    assert execute("Gather", a, offsets, count=333, scalar=3 * a.itemsize)[:334].tolist() == [
        *picked[:333],
        0,
    ]

    width = 256 // a.itemsize
    lanes = [0, 5, width - 1]
    expected = np.zeros((3, 2 * width), dtype)
    expected[:, lanes] = picked.reshape(-1, width)[:3, lanes]
    found = execute("Gather", a, offsets, lanes=lanes, repeats=3, repeat=(16, 0, 0), scalar=3 * a.itemsize)
    np.testing.assert_array_equal(found[: expected.size], expected.ravel())


@WIDTHS
@pytest.mark.parametrize("dst", [DST, SRC0])
def test_built_in_patterns(execute, dtype, dst):
    a = random_bits(dtype, 1024 // np.dtype(dtype).itemsize)
    for pattern, expected in enumerate((a[0::2], a[1::2], a[0::4], a[1::4], a[2::4], a[3::4], a), 1):
        found = execute("BuiltInPattern", a, dst=dst, count=0, repeats=4, scalar=pattern)
        assert (found[: len(expected)].tolist(), found[-1]) == (expected.tolist(), len(expected))


@WIDTHS
def test_counter_mode_takes_its_count_from_every_repeat(execute, dtype):
    a, pattern = random_bits(dtype, 1024), random_bits(dtype, 32, seed=1)
    rows = a.reshape(-1, 512 // a.itemsize)[:2, :70]
    keep = np.unpackbits(pattern.view(np.uint8), bitorder="little")[:512].reshape(2, 256)[:, :70] != 0
    found = execute("OwnPattern", a, pattern, counter=True, count=70, repeats=2, repeat=(0, 16, 1))
    assert (found[: keep.sum() + 1].tolist(), found[-1]) == ([*rows[keep], 0], keep.sum())


@pytest.mark.parametrize(
    ("op", "offset", "options", "message"),
    [
        ("ShiftLeft", 0, {"count": 1, "scalar": 33}, "the shift is 33"),
        ("Gather", 2, {"count": 1}, "multiples of the 4-byte element"),
        ("Gather", 16384, {"count": 1}, "src covers"),
        ("Gather", 0, {"count": 128, "dst": SRC0}, "dst and src overlap"),
        ("Gather", 0, {"count": 256 * 64}, "repeatTime is 256"),
        ("BuiltInPattern", 0, {"count": 0, "scalar": 8}, "patterns are 1 to 7"),
        ("BuiltInPattern", 0, {"count": 0, "scalar": 1, "counter": True}, "needs at least 1"),
        ("BuiltInPattern", 0, {"count": 0, "scalar": 1, "dst": SRC0 + 32}, "dst and src0 overlap"),
    ],
)
def test_refusals(execute, op, offset, options, message):
    with pytest.raises(KernelFault, match=message):
        execute(op, random_bits(np.uint32, 64), np.array([offset], np.uint32), **options)


@pytest.mark.parametrize(("op", "per_cycle"), [("ShiftLeft", 64), ("BuiltInPattern", 32), ("Gather", 5)])
@pytest.mark.parametrize("timing_only", [0, 1])
def test_throughput_is_the_manuals(execute, op, per_cycle, timing_only):
    with record("Ascend910B1", {"timing_only": timing_only}) as run:
        for repeats in (10, 20):
            execute(op, random_bits(np.uint32, 64), dst=256, count=64 * repeats, repeats=repeats, scalar=4)
    short, long = (launch.busy_micros["vector"] * 1850 for launch in run.launches)
    assert 640 / (long - short) == pytest.approx(per_cycle, rel=0.01)
