"""Each check has a faulty kernel that trips it, and a repaired twin that passes."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch

import normkit
from normkit.aclnn import KernelFault
from normkit.kernel_file import KernelFile

KERNELS = Path(__file__).with_name("kernels")

# kernel: (the check that it trips, words that the report must hold)
ONE_CORE = {
    "VectorReadsLoad": ("hazard", "reads byte 0 .* pipe V, .* writes it on pipe MTE2.* HardEvent::MTE2_V"),
    "LoadOverwritesVectorInput": ("hazard", "writes byte 0 .* reads it on pipe V.* HardEvent::V_MTE2"),
    "StoreReadsVector": ("hazard", "HardEvent::V_MTE3"),
    "VectorOverwritesStore": ("hazard", "HardEvent::MTE3_V"),
    "VectorReadsVector": ("hazard", "PipeBarrier<PIPE_V>"),
    "LoadOverwritesLoad": ("hazard", "PipeBarrier<PIPE_MTE2>"),
    "StoreOverwritesStore": ("hazard", "byte 32 of out .* PipeBarrier<PIPE_MTE3>"),
    "LoadReadsOwnStore": ("hazard", "HardEvent::MTE3_MTE2"),
    "ScalarReadsVector": ("hazard", "byte 20 .* HardEvent::V_S"),
    "VectorReadsScalar": ("hazard", "HardEvent::S_V"),
    "FlagSetTooEarly": ("hazard", "HardEvent::MTE2_V"),
    "InterleavedLanesCollide": ("hazard", "byte 16 "),
    "HazardBehindLongHistory": ("hazard", "HardEvent::V_MTE2"),
    "InputQueueCopiedOut": ("hazard", "HardEvent::MTE2_MTE3"),
    "HazardInsideHelper": ("hazard", "is called from"),
    "VectorPastBuffer": ("bounds", "0 to 4100 .* own buffer is 0 to 4096"),
    "VectorBeforeBuffer": ("bounds", "own buffer is 4096 to 8192"),
    "StridePastUnifiedBuffer": ("bounds", "Unified Buffer has 196608"),
    "BrcbPastBuffer": ("bounds", "dst covers"),
    "BuffersExceedUnifiedBuffer": ("bounds", "need 196640 bytes"),
    "SlicePastScratch": ("bounds", "32 to 4128 of a TBuf of 4096"),
    "LoadPastInput": ("bounds", "996 to 1028 of in, which has 1024"),
    "OffsetPast32Bits": ("bounds", "17179869184"),
    "StorePastOutput": ("bounds", "0 to 1056 of out"),
    "StoreToInput": ("bounds", "is an input"),
    "StoreToSystemWorkspace": ("bounds", "GetUserWorkspace"),
    "LoadFromNull": ("bounds", "is null"),
    "MisalignedVector": ("alignment", "byte 16 "),
    "MisalignedCopy": ("alignment", "byte 4 "),
    "MisalignedBlockResult": ("alignment", "multiple of 32"),
    "RepeatOverflow": ("field", "repeatTime is 256"),
    "RepeatStrideOverflow": ("field", "srcRepStride is 256"),
    "MaskOverflow": ("field", "mask is 65"),
    "ZeroDstBlockStride": ("field", "dstBlkStride is 0"),
    "BurstCountOverflow": ("field", "blockCount is 4096"),
    "ShortGapOverflow": ("field", "srcStride is 65536"),
    "PaddingOverflow": ("field", "rightPadding is 9"),
    "Bfloat16CastWithoutRounding": ("dtype", "takes CAST_RINT"),
    "AtomicOfOtherType": ("dtype", "on for half"),
    "OverlapWithinRepeat": ("overlap", "in part within repeat 0"),
    "OverlapAcrossRepeats": ("overlap", "repeat 1 reads, as src,"),
    "AccumulateThroughSrc0": ("overlap", "as src0"),
    "AccumulateWithAxpy": ("overlap", "as dst"),
    "WidenInPlace": ("overlap", "in part"),
    "BrcbInPlace": ("overlap", "does not allow"),
    "UnwrittenReachesOutput": ("unwritten", "byte 252 of out"),
    "UnwrittenReachesScalar": ("unwritten", "nothing wrote"),
    "GarbagePaddingIsSummed": ("unwritten", "padding"),
    "UnwrittenThroughWorkspace": ("unwritten", "byte 20 of out"),
    "AtomicAddToUnwritten": ("unwritten", "no core had written"),
    "CopyDropsItsTail": ("unwritten", "no core wrote bytes 992 to 1024 of out"),
    "WaitWithoutSet": ("deadlock", "flag 1 of MTE2_V is not set"),
    "SetWithoutWait": ("event", "flag 2 of V_MTE2 is left set"),
    "FetchedIdUsedTwice": ("event", "still set"),
    "ReservedEventId": ("event", "reserves 6 and 7"),
    "EventIdsExhausted": ("event", "all 8 ids of MTE2_V"),
    "TooManyQueueBuffers": ("event", "all 8 ids of V_MTE2"),
    "TooManyBuffers": ("queue", "at most 64"),
    "QueueWithoutInitBuffer": ("queue", "InitBuffer is missing"),
    "AllocWithNoFreeBuffer": ("deadlock", "spin"),
    "EnQueBeyondDepth": ("queue", "depth is 1"),
    "DeQueWhenEmpty": ("queue", "empty"),
    "UseWhileQueued": ("queue", "in its queue"),
    "FreeTwice": ("queue", "was freed"),
    "FreeToOtherQueue": ("queue", "not from this queue"),
    "LeakedBuffer": ("queue", "leaked"),
    "UseAfterReset": ("queue", "since been reset"),
    "SecondPipe": ("queue", "one TPipe"),
    "CounterModeLeftOn": ("state", "SetMaskNorm"),
    "LaneMaskInCounterMode": ("state", "SetMaskNorm"),
    "ReduceSumOfRepeatsInCounterMode": ("state", "no counter mode"),
    "AtomicLeftOn": ("state", "SetAtomicNone"),
    "SyncAllInWrongKernelType": ("launch", "KERNEL_TYPE_MIX_AIV_1_0"),
    "SpinOnGlobalMemory": ("deadlock", "one global address"),
    "UnknownTilingKey": ("launch", "tiling key 0"),
    "FaultInDestructor": ("deadlock", "not set"),
}
TWO_CORES = {
    "CoresWriteSameBytes": ("hazard", r"on core (\d): .* byte 8 of out .* of core (?!\1).* missing SyncAll"),
    "CoreReadsAnothersWrite": ("hazard", "missing SyncAll"),
    "CoreOverwritesAnothersRead": ("hazard", "reads it on pipe MTE2 of core 0"),
    "AtomicAddBeforeClear": ("hazard", "adds atomically"),
    "CrossCoreFlagOnWrongPipe": ("hazard", "missing SyncAll"),
    "ScalarWritesShareLine": ("scalar-cache", "must not share a line"),
    "ScalarWriteNotFlushed": ("scalar-cache", "DataCacheCleanAndInvalid"),
    "ScalarReadsStaleLine": ("scalar-cache", "since written"),
    "CoreSkipsSyncAll": ("deadlock", "waits for core 1, which has ended"),
    "CoresWaitForDifferentFlags": ("deadlock", "core 1, which waits at"),
    "CrossCoreFlagLeftSet": ("event", "not every core waits"),
}
FAULTS = ONE_CORE | TWO_CORES


@cache
def sources():
    """For each kernel, its file and the sites of its marked lines."""
    found = {}
    for file in ("hazards.cpp", "operands.cpp", "protocol.cpp"):
        marked = {}
        for number, line in enumerate((KERNELS / file).read_text().splitlines(), 1):
            if start := re.match(r"KERNEL\((\w+)\)", line):
                marked = {}
                found[start[1]] = (file, marked)
            elif marker := re.search(r"// (fault|other)$", line):
                marked[marker[1]] = f"{file}:{number}"
    return found


@cache
def compiled(file):
    return KernelFile(KERNELS / file, ["-DASCSIM_STRICT"])


def launch(kernel, repaired, **options):
    defaults = {
        "cores": 2 if kernel in TWO_CORES else 1,
        "workspace_bytes": 1 << 17,
        "in_place": () if kernel == "CopyDropsItsTail" else ["out"],
    }
    compiled(sources()[kernel][0]).launch(
        kernel,
        {"in": torch.zeros(256)},
        {"out": torch.zeros(256)},
        tiling=bytes([repaired]),
        **defaults | options,
    )


def test_every_kernel_is_in_the_table():
    assert set(sources()) == {*FAULTS, "OnlySyncAll"}


@pytest.mark.parametrize("kernel", FAULTS)
def test_faulty_kernel_is_caught_and_its_twin_passes(kernel):
    check, words = FAULTS[kernel]
    with normkit.simulate() as run:
        with pytest.raises(KernelFault) as caught:
            launch(kernel, repaired=False)
        launch(kernel, repaired=True)
    report = str(caught.value)
    assert re.match(rf"{kernel}: (\S+: )?{check}\b", report), report
    assert re.search(words, report), report
    marked = sources()[kernel][1]
    for site in marked.values():
        assert re.search(rf"{site}\b", report), report
    # Of two cores that race, the report starts with the one that is modelled to come second.
    if "fault" in marked and kernel not in ("HazardInsideHelper", "CoreReadsAnothersWrite"):
        assert f"{marked['fault']}: {check} on core " in report
    assert [(twin.op, twin.alarms) for twin in run.launches] == [(kernel, ())]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workspace_bytes": None}, "needs a workspace"),
        ({"batch_mode": False}, r"SetScheduleMode\(1\)"),
        ({"cores": 41}, "blockDim is 41, and Ascend910B3 has 1 to 40"),
        ({"cores": 0}, "blockDim is 0"),
        ({"tiling_key": 7}, "matches tiling key 7"),
    ],
)
def test_a_launch_that_the_chip_cannot_run_is_refused(options, words):
    with normkit.simulate("Ascend910B3") as run:
        with pytest.raises(KernelFault, match=words):
            launch("OnlySyncAll", repaired=True, **options)
        launch("OnlySyncAll", repaired=True, cores=40)
    assert [twin.cores for twin in run.launches] == [40]


def test_keep_going_lists_alarms_instead_of_raising():
    with normkit.simulate(keep_going=True) as run:
        launch("CoresWriteSameBytes", repaired=False, cores=4)
    (alarm,) = run.launches[0].alarms
    assert (alarm.check, alarm.times) == ("hazard", 3)
    assert "missing SyncAll" in alarm.message


@pytest.mark.parametrize("kernel", ["VectorReadsVector", "ScalarReadsVector", "VectorReadsScalar"])
def test_auto_sync_adds_what_the_compiler_adds_at_the_same_cost(kernel):
    with normkit.simulate(auto_sync=True, constants={"basic_block_cycles": 0}) as run:
        launch(kernel, repaired=False)
        launch(kernel, repaired=True)
    added, written = run.launches
    assert [alarm.check for alarm in added.alarms] == ["auto-sync"]
    assert added.micros == written.micros


@pytest.mark.parametrize("kernel", ["VectorReadsLoad", "LoadOverwritesLoad", "VectorOverwritesStore"])
def test_auto_sync_leaves_the_copy_pipes_to_the_kernel(kernel):
    with normkit.simulate(auto_sync=True), pytest.raises(KernelFault, match="hazard"):
        launch(kernel, repaired=False)


def test_the_950_has_a_larger_unified_buffer():
    with normkit.simulate("Ascend950PR_9599"):
        launch("BuffersExceedUnifiedBuffer", repaired=False, cores=72)
        with pytest.raises(KernelFault, match="has 1 to 72"):
            launch("BuffersExceedUnifiedBuffer", repaired=False, cores=73)
