"""TransDataTo5HD: its values, as in CANN's documents, its refusals and its time."""

import struct

import pytest
import torch

import normkit
from normkit.aclnn import KernelFault

IMAGE_BYTES = 32768
SOURCE = 512  # in blocks


def transpose(machine, image, repeats, dst_stride, src_stride, dst, src):
    after = torch.empty_like(image)
    tiling = struct.pack("36i", image.element_size(), repeats, dst_stride, src_stride, *dst, *src)
    machine.launch("Transpose", {"before": image}, {"after": after}, tiling=tiling)
    return after


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("repeats", [1, 3])
def test_sixteen_lines_become_columns(machine, dtype, repeats):
    image = torch.randn(IMAGE_BYTES // dtype.itemsize).to(dtype)
    lines = image.view(IMAGE_BYTES // 32, -1)[SOURCE : SOURCE + 16 * repeats].view(16, -1)
    expected = image.clone()
    expected[: lines.numel()] = lines.T.flatten()
    strides = (16, 1) if repeats > 1 else (0, 0)
    sources = range(SOURCE, SOURCE + 16 * repeats, repeats)
    assert torch.equal(transpose(machine, image, repeats, *strides, range(16), sources), expected)


@pytest.mark.parametrize(
    ("repeats", "strides", "dst", "message"),
    [
        (1, (16, 1), range(16), "make both 0"),
        (256, (0, 0), range(16), "repeatTimes"),
        (1, (0, 0), range(SOURCE - 1, SOURCE + 15), r"dstList\[1\] overlaps"),
        (2, (8, 16), range(16), r"dstList\[8\] overlaps"),
        (2, (16, 16), range(1000, 1016), "dstList covers"),
    ],
)
def test_refusals(machine, repeats, strides, dst, message):
    with pytest.raises(KernelFault, match=message):
        transpose(machine, torch.zeros(IMAGE_BYTES // 4), repeats, *strides, dst, range(SOURCE, SOURCE + 16))


def test_a_repeat_takes_two_cycles_or_one_for_each_block_of_a_bank_group(machine):
    with normkit.simulate() as run:
        for pitch in (17, 16):
            sources = range(SOURCE, SOURCE + 16 * pitch, pitch)
            transpose(machine, torch.zeros(IMAGE_BYTES // 4), 16, 16, 1, range(16), sources)
    cycles = [launch.busy_micros["vector"] * 1850 for launch in run.launches]
    assert cycles == pytest.approx([22 + 16 * 2, 22 + 16 * 16], rel=1e-3)
