"""Run on the simulated chip, and read what each launch would have cost there. All times are modelled."""

import ctypes
import itertools
import json
import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from normkit import aclnn
from normkit.aclnn.sim import launching, use_settings
from normkit.backend import use_backend
from normkit.choices import Choices

DEFAULT_SOC = "Ascend910B1"

UNITS = {"S": "scalar", "V": "vector", "MTE2": "copy-in", "MTE3": "copy-out", "HBM": "memory"}
"""A core's four pipes by CANN's names, and the memory channel that all cores share."""


class LineCost(NamedTuple):
    """What one call in the kernel's source cost. Times are means over the cores."""

    site: str
    call: str
    pipe: str
    calls: int
    micros: float
    bank_conflict_micros: float
    callers: tuple[str, ...]
    """The lines that led to ``site``, innermost first. Empty without ``callers=True``."""


class Alarm(NamedTuple):
    """A broken rule that ``keep_going`` passed over, or a sync that ``auto_sync`` added."""

    check: str
    message: str
    times: int


class Event(NamedTuple):
    """One instruction, in microseconds from the kernel's start."""

    core: int
    pipe: str
    call: str
    site: str
    start: float
    end: float


@dataclass(frozen=True)
class Launch:
    """One kernel launch. On a chip that has no cycle model, the Ascend 950, every time is NaN."""

    op: str
    """The CANN operator's type, such as "NkRowNorm"; or "Contiguous", CANN's copy of a strided input."""
    soc: str
    cores: int
    tiling_key: int
    instructions: int
    micros: float
    """From the launch to the last core's end."""
    core_micros: float
    """The same without the cost of launching."""
    gm_bytes: int
    """Global memory read plus written."""
    workspace_bytes: int
    """Without the 16 MiB that CANN adds for itself."""
    ub_bytes: int
    """The highest Unified Buffer address in use."""
    memory_gb_per_s: float
    """The rate at which the chip's memory is modelled to read. A write costs more: see `floor_micros`."""
    busy_micros: dict[str, float]
    """For each of UNITS; a pipe's figure is its busiest core's."""
    lines: tuple[LineCost, ...] = field(repr=False)
    """The costliest first."""
    alarms: tuple[Alarm, ...] = field(repr=False)
    syncs: tuple[str, ...] = field(repr=False)
    """Empty outside the mutation run."""
    events: tuple[Event, ...] = field(repr=False)
    """Empty without ``trace=True``."""

    @property
    def load(self) -> dict[str, float]:
        """The share of ``core_micros`` for which each unit is busy."""
        return {unit: min(busy / (self.core_micros or 1.0), 1.0) for unit, busy in self.busy_micros.items()}

    @property
    def bottleneck(self) -> str:
        """The busiest unit; or "launch" if launching takes longer than the kernel, or "latency" if no
        unit is busy for even half of it."""
        if math.isnan(self.micros):
            return "unknown"
        load = self.load
        if self.core_micros < self.micros / 2:
            return "launch"
        if max(load.values()) < 0.5:
            return "latency"
        # A copy pipe counts as busy while it waits for memory, so it is to blame only if memory has room.
        if load["memory"] >= 0.8:
            del load["copy-in"], load["copy-out"]
        return max(load, key=load.__getitem__)


def _without_times(record: dict[str, Any]) -> dict[str, Any]:
    return record | {
        **dict.fromkeys(("micros", "core_micros", "memory_gb_per_s"), math.nan),
        "busy_micros": dict.fromkeys(UNITS, math.nan),
        "lines": [],
        "events": [],
    }


def _parse_launch(record: dict[str, Any]) -> Launch:
    if not record.pop("is_timed"):
        record = _without_times(record)
    lines = (
        LineCost(site, call, UNITS[pipe], calls, micros, conflicts, tuple(callers))
        for site, call, pipe, calls, micros, conflicts, callers in record["lines"]
    )
    parsed: dict[str, Any] = {
        "busy_micros": {UNITS[unit]: busy for unit, busy in record["busy_micros"].items()},
        "lines": tuple(sorted(lines, key=lambda line: (-line.micros, line))),
        "alarms": tuple(Alarm(*alarm) for alarm in record["alarms"]),
        "syncs": tuple(record["syncs"]),
        "events": tuple(Event(core, UNITS[pipe], *rest) for core, pipe, *rest in record["events"]),
    }
    return Launch(**(record | parsed))


_log_numbers = itertools.count()


class Run:
    """The launches of one `simulate` block."""

    def __init__(self, soc: str, settings: Mapping[str, float | str]) -> None:
        self.soc = soc
        self._settings = settings
        self._launches: list[Launch] = []
        self._log = str(next(_log_numbers))
        self._thread = threading.get_ident()

    @property
    def launches(self) -> list[Launch]:
        """Those so far, in order. A launch that faulted is not among them."""
        self._collect()
        return self._launches

    @property
    def micros(self) -> float:
        """All launches, one after another."""
        return sum(launch.micros for launch in self.launches)

    def _collect(self) -> None:
        self._launches += map(
            _parse_launch, json.loads(aclnn.sim_library().ascsim_take_log(self._log.encode()))
        )

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write every instruction in Chrome's trace format, which ui.perfetto.dev opens."""
        if not self._settings.get("trace"):
            raise ValueError("no trace was kept: use normkit.simulate(trace=True)")
        if math.isnan(self.micros):
            raise ValueError(f"{self.soc} has no cycle model, and so no timeline")
        Path(path).write_text(json.dumps({"traceEvents": list(_trace_events(self.launches))}))


def _trace_events(launches: list[Launch]) -> Iterator[dict[str, Any]]:
    """A process for each core and a thread for each pipe, after one process for the launches."""
    pipes = list(UNITS.values())[:4]

    def thread(core: int, pipe: str) -> dict[str, int]:
        return {"pid": core + 2, "tid": (core + 2) * len(pipes) + pipes.index(pipe)}

    def span(name: str, start: float, end: float) -> dict[str, Any]:
        # Perfetto counts whole nanoseconds, and drops a slice that rounding makes overlap the next.
        start, end = round(start, 3), round(end, 3)
        return {"ph": "X", "name": name, "ts": start, "dur": round(end - start, 3)}

    yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "launches (modelled)"}}
    for core in range(max((launch.cores for launch in launches), default=0)):
        yield {"ph": "M", "name": "process_name", "pid": core + 2, "args": {"name": f"core {core:02}"}}
        for pipe in pipes:
            yield {"ph": "M", "name": "thread_name", **thread(core, pipe), "args": {"name": pipe}}
    now = 0.0
    for launch in launches:
        yield {**span(launch.op, now, now + launch.micros), "pid": 1, "tid": 1}
        begin = now + launch.micros - launch.core_micros
        for event in launch.events:
            where = thread(event.core, event.pipe)
            yield {
                **span(event.call, begin + event.start, begin + event.end),
                **where,
                "args": {"at": event.site},
            }
        now += launch.micros


_runs: Choices[Run] = Choices()


def model_constants() -> list[dict[str, Any]]:
    """The cycle model's constants, each with its name, value and source."""
    constants: list[dict[str, Any]] = json.loads(aclnn.sim_library().ascsim_constants())
    return constants


def floor_micros(read_bytes: float, written_bytes: float, soc: str = DEFAULT_SOC) -> float:
    """One launch on all cores, plus the time for which these bytes keep memory busy.

    Inside a `simulate` block it follows that block's constants and ``timed_alone``.
    """
    micros = ctypes.c_double()
    sizes = map(ctypes.c_double, (read_bytes, written_bytes))
    with launching():
        refusal = aclnn.sim_library().ascsim_floor_micros(soc.encode(), *sizes, ctypes.byref(micros))
    if refusal:
        raise ValueError(refusal.decode())
    return micros.value


@contextmanager
def record(soc: str, settings: Mapping[str, float | str]) -> Iterator[Run]:
    """`simulate` with the simulator's own settings, as ASCSIM_SETTINGS names them."""
    run = Run(soc, settings)
    with use_backend("sim"), aclnn.use_soc(soc), _runs.choose(run):
        # An outer block also sees the launches of an inner one. Another thread's block does not.
        logs = " ".join(other._log for other in _runs.open_values() if other._thread == run._thread)
        chosen = (f"{name}={value}" for name, value in settings.items())
        try:
            with use_settings(
                ",".join([os.environ.get("ASCSIM_SETTINGS", ""), *chosen, f"record=1,logs={logs}"])
            ):
                yield run
        finally:
            run._collect()


@contextmanager
def simulate(
    soc: str = DEFAULT_SOC,
    *,
    trace: bool = False,
    auto_sync: bool = False,
    keep_going: bool = False,
    fuse_multiply_add: bool = False,
    constants: Mapping[str, float] | None = None,
    timed_alone: bool = False,
    callers: bool = False,
) -> Iterator[Run]:
    """Use the "sim" backend on the chip ``soc``, and record each launch. Keep ``backward()`` inside.

    The block holds for its own thread, and for any thread that has opened none.

    ``trace`` keeps every instruction, for `Run.write_trace`. ``auto_sync`` adds the syncs that CANN's
    compiler adds unless told not to. ``keep_going`` lists broken rules in `Launch.alarms` instead of
    raising at the first. ``fuse_multiply_add`` rounds Axpy and its kin once instead of twice.
    ``constants`` replaces constants of the cycle model by name. ``timed_alone`` leaves out the writes that
    L2 still holds when a launch ends, as a profiler's timing of one kernel does. A training step pays
    for them. ``callers`` fills `LineCost.callers`, which is slow and needs addr2line.
    """
    switches = {
        "trace": trace,
        "auto_sync": auto_sync,
        "keep_going": keep_going,
        "fuse_multiply_add": fuse_multiply_add,
        "timed_alone": timed_alone,
        "callers": callers,
    }
    settings = {name: 1.0 for name, is_on in switches.items() if is_on}
    with record(soc, settings | {name: float(value) for name, value in (constants or {}).items()}) as run:
        yield run
