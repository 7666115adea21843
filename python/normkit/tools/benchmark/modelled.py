"""Runs a case on the simulated chip and sets its modelled time beside the floor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from normkit.tools.benchmark.measured import Row, wrong_outputs
from normkit.tools.cases.case import Args, Case, Shape, unavoidable_bytes
from normkit.tools.simulation import Run, floor_micros, record, simulate


def _figures(run: Run, args: Args, outputs: Sequence[Tensor]) -> Row:
    if math.isnan(run.micros):
        raise ValueError(f"{run.soc} has no cycle model, so there is no time to report")
    longest = max(run.launches, key=lambda launch: launch.micros)
    read, written = unavoidable_bytes(args, ()), unavoidable_bytes((), outputs)
    return {
        "launches": len(run.launches),
        "micros": run.micros,
        "floor_micros": floor_micros(read, written, run.soc),
        "gm_bytes": sum(launch.gm_bytes for launch in run.launches),
        "unavoidable_bytes": read + written,
        # The copies of strided inputs and the kernel's own part lie side by side.
        "workspace_bytes": sum(launch.workspace_bytes for launch in run.launches),
        "bottleneck": longest.bottleneck,
    }


def model(case: Case, args: Args, soc: str) -> Row:
    """The call's figures, with every launch and copy that it causes, if its results are right."""
    with simulate(soc) as run:
        outputs = case.run(args)
    row: Row = {"soc": soc, "wrong": wrong_outputs(case.errors(args, outputs))}
    return row if row["wrong"] else row | _figures(run, args, outputs)


def _with_memory(arg: object) -> object:
    if not isinstance(arg, Tensor):
        return arg
    storage = torch.empty(arg.untyped_storage().nbytes() // arg.element_size(), dtype=arg.dtype)
    # Integers are counts, and a kernel may branch on them.
    storage = storage if arg.is_floating_point() else storage.fill_(2)
    return storage.as_strided(arg.shape, arg.stride(), arg.storage_offset())


def model_unchecked(case: Case, shape: Shape, dtype: torch.dtype, soc: str) -> Row:
    """The same figures some ten times sooner: no value is drawn, moved or computed."""
    with torch.device("meta"):
        layouts = case.arguments(shape, dtype, "meta")
    args = tuple(map(_with_memory, layouts))
    with record(soc, {"timing_only": 1}) as run:
        outputs = case.run(args)
    return {"soc": soc, **_figures(run, args, outputs)}
