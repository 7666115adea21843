"""Timing that treats its contenders alike."""

import ctypes
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

# A sample shorter than this is mostly the clock's and the scheduler's noise, so it repeats the call.
_LEAST_SAMPLE_SECONDS = 0.005
# More than the L2 cache of any supported NPU.
_FILLER_BYTES = 256 << 20


@dataclass(frozen=True)
class Timing:
    millis: float
    """The median."""
    spread: float
    """The interquartile range as a share of the median."""


def time_interleaved(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    synchronize: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """The median and the spread of each contender's ``sample_interleaved``."""
    samples = sample_interleaved(contenders, rounds, synchronize)
    return {name: _summarise(seconds) for name, seconds in samples.items()}


def sample_interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int, synchronize: Callable[[], object]
) -> dict[str, list[float]]:
    """Seconds for each contender once a round, in a shuffled order, so that drift and caches favour none."""

    def sample(name: str, calls: int) -> float:
        run = contenders[name]
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize()
        return (time.perf_counter() - start) / calls

    # The first of the two calls warms up.
    calls = {
        name: math.ceil(_LEAST_SAMPLE_SECONDS / min(sample(name, 1), sample(name, 1))) for name in contenders
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in _turns(list(contenders), rounds):
        samples[name].append(sample(name, calls[name]))
    return samples


def _turns(names: list[str], rounds: int) -> list[str]:
    shuffler = random.Random(0)
    return [name for _ in range(rounds) for name in shuffler.sample(names, len(names))]


def time_on_device(
    contenders: Mapping[str, Callable[[], object]], rounds: int, device: torch.device
) -> tuple[dict[str, Timing], dict[str, Timing]]:
    """Each contender's time on the device, between two events, and the host's time to issue it.

    Events around a call that the host issues slowly would time the host. So the device is first given a
    buffer to clear, for twice as long as the host needs. That also empties its cache of the operands.
    """
    module = torch.get_device_module(device)
    filler = torch.empty(_FILLER_BYTES // 4, device=device)

    def sample(run: Callable[[], object], fills: int) -> tuple[float, float]:
        start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
        for _ in range(fills):
            filler.zero_()
        start.record()
        began = time.perf_counter()
        run()
        host_seconds = time.perf_counter() - began
        end.record()
        module.synchronize()
        return start.elapsed_time(end) / 1e3, host_seconds

    # The first of each two calls warms up.
    fill_seconds = min(sample(filler.zero_, 1)[0] for _ in range(2))
    fills = {
        name: math.ceil(2 * min(sample(run, 0)[1] for _ in range(2)) / fill_seconds)
        for name, run in contenders.items()
    }
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for name in _turns(list(contenders), rounds):
        samples[name].append(sample(contenders[name], fills[name]))
    on_device = {name: _summarise([pair[0] for pair in pairs]) for name, pairs in samples.items()}
    return on_device, {name: _summarise([pair[1] for pair in pairs]) for name, pairs in samples.items()}


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> tuple[float, float, float]:
    """The median of the rounds' ratios, and the ends of its 95% confidence interval by the sign test.

    A machine's speed drifts by more between rounds than within one, so pairs resolve what medians cannot.
    Below six rounds no such interval exists, and its ends are 0 and infinity.
    """
    ratios = sorted(above / below for above, below in zip(numerators, denominators, strict=True))
    count = len(ratios)
    tails = accumulate(math.comb(count, fewer) for fewer in range(count))
    rank = sum(40 * tail <= 2**count for tail in tails)
    bounds = [0.0, *ratios, math.inf]
    return statistics.median(ratios), bounds[rank], bounds[-1 - rank]


def _summarise(seconds: list[float]) -> Timing:
    low, median, high = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else seconds * 3
    return Timing(median * 1e3, (high - low) / median)


def keep_freed_memory() -> bool:
    """Make glibc reuse freed blocks of any size for the rest of the process, as caching allocators do.

    By default it unmaps each block of 32 MiB or more, so a large output is faulted in on every call.
    Returns whether the C library took the setting.
    """
    m_trim_threshold, m_mmap_max = -1, -4
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    return bool(mallopt and mallopt(m_mmap_max, 0) and mallopt(m_trim_threshold, -1))
