"""The calls and idioms of other people's kernels: Broadcast, counter mode, warnings and debugging."""

import struct
from pathlib import Path

import pytest
import torch

import normkit
from normkit.aclnn import KernelFault
from normkit.kernel_file import KernelFile

SOURCE = Path(__file__).with_name("kernels") / "library.cpp"
RAMP = torch.arange(2048.0)


@pytest.fixture(scope="module")
def library():
    return KernelFile(SOURCE)


def run(library, kernel, source, out=None, tiling=b"\1", **options):
    library.launch(kernel, {"in": source}, {"out": out}, tiling=tiling, workspace_bytes=1024, **options)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("shape", "target", "scratch"),
    [
        ((1, 48), (19, 48), 32),
        ((1, 48), (1, 48), 32),
        ((1, 1), (3, 6), 32),
        ((300, 1), (300, 16), 16384),
        ((37, 1), (37, 80), 512),
        ((37, 1), (37, 18), 2048),
        ((37, 1), (37, 18), 0),
    ],
)
def test_broadcast_is_expand(library, dtype, shape, target, scratch):
    source = RAMP.to(dtype)
    tiling = struct.pack("6I", dtype.itemsize, *shape, *target, scratch)
    found = run(library, "SpreadShape", source, torch.empty(target, dtype=dtype), tiling)
    assert torch.equal(found, source[: shape[0] * shape[1]].view(shape).expand(target))


@pytest.mark.parametrize(
    ("shape", "target", "message"),
    [((1, 5), (2, 5), "whole number of blocks"), ((9, 1), (9, 8), "large enough")],
)
def test_broadcast_refuses_what_cann_cannot_do(library, shape, target, message):
    with pytest.raises(KernelFault, match=message):
        run(library, "SpreadShape", RAMP, torch.empty(target), struct.pack("6I", 4, *shape, *target, 32))


def test_copy_and_brcb_keep_their_repeats_in_counter_mode(library):
    copied, spread = run(library, "CopyInCounterMode", RAMP, torch.empty(272)).split([144, 128])
    assert torch.equal(copied.view(18, 8), RAMP[:1152].view(18, 64)[:, :8])
    assert torch.equal(spread, RAMP[:16].repeat_interleave(8))


def test_idioms_that_cann_ships_are_warnings_unless_the_kernel_is_strict(library):
    source = torch.randn(1024).half()
    with normkit.simulate() as record:
        assert torch.equal(run(library, "WidenFromUpperHalf", source, torch.empty(1024)), source.float())
        run(library, "UseAfterFree", RAMP)
    assert [[alarm.check for alarm in launch.alarms] for launch in record.launches] == [["warning"]] * 2
    strict = KernelFile(SOURCE, ["-DASCSIM_STRICT"])
    for kernel, message in (("WidenFromUpperHalf", "overlap in part"), ("UseAfterFree", "was freed")):
        with pytest.raises(KernelFault, match=message):
            run(strict, kernel, source, torch.empty(1024))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [("WidenFromUpperHalf", "what an earlier repeat wrote"), ("UseAfterFree", "V_MTE2")],
)
def test_a_warned_idiom_is_still_a_fault_where_it_loses_data(library, kernel, message):
    with pytest.raises(KernelFault, match=message):
        run(library, kernel, RAMP, torch.empty(1024), tiling=b"\0")


def test_software_sync_all_and_the_accumulator(library):
    source = torch.cat([RAMP[:1024] + 1, torch.zeros(24)])
    found = run(library, "PassSumsOn", source, torch.empty(3, 2), cores=3, batch_mode=False)
    assert torch.equal(found, source[:384].view(3, 128)[:, :100].sum(1, keepdim=True).roll(-1).expand(3, 2))
    with pytest.raises(KernelFault, match="must start as zeros"):
        run(library, "PassSumsOn", source, torch.empty(3, 2), tiling=b"\0", cores=3)


def test_printing_and_assertions(library, capfd):
    run(library, "Debug", RAMP / 2)
    lines = capfd.readouterr().out.splitlines()
    assert lines[::2] == [
        "core -1099511627776 64 ff 1.500000 -2.000000 100%",
        "[1, 1.5, 2]",
        "[-7, -7]",
        "[0, 0.5]",
    ]
    assert lines[1].startswith("DumpTensor: desc=1 on core 0 at library.cpp:")
    with pytest.raises(
        KernelFault, match=r"library.cpp:\d+: .*`\*tiling != 0` does not hold. 2 blocks are too few"
    ):
        run(library, "Debug", RAMP, tiling=b"\0")
