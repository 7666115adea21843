"""Runs a case on the simulated chip and sets its modelled time beside the floor."""

import math

from normkit.benchmark.measured import Row, wrong_outputs
from normkit.cases.case import Args, Case, unavoidable_bytes
from normkit.simulation import simulate


def model(case: Case, args: Args, soc: str) -> Row:
    """The floor is one launch plus the unavoidable bytes at the model's memory bandwidth."""
    with simulate(soc) as run:
        outputs = case.run(args)
    if math.isnan(run.micros):
        raise ValueError(f"{soc} has no cycle model, so there is no time to report")
    row: Row = {"soc": soc, "wrong": wrong_outputs(case.errors(args, outputs))}
    if row["wrong"]:
        return row
    longest = max(run.launches, key=lambda launch: launch.micros)
    least_bytes = unavoidable_bytes(args, outputs)
    return row | {
        "launches": len(run.launches),
        "micros": run.micros,
        "floor_micros": longest.micros - longest.core_micros + least_bytes / (longest.memory_gb_per_s * 1e3),
        "gm_bytes": sum(launch.gm_bytes for launch in run.launches),
        "unavoidable_bytes": least_bytes,
        "workspace_bytes": sum(launch.workspace_bytes for launch in run.launches),
        "bottleneck": longest.bottleneck,
    }
