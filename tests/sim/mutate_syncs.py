"""Drops each explicit sync of normkit's kernels in turn, and checks that the simulator notices.

A dropped flag is still set and waited for but orders nothing, so the catch must be a real hazard and
not an unpaired event. The exception is a flag that only primes or drains a loop's flag: it is removed
outright, provided that its partner was caught the strict way. Exits 1 if a drop goes unnoticed, or if no
workload reaches a sync in the sources.
"""

import argparse
import re
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from normkit.aclnn import KernelFault
from normkit.cases import Case, select_cases
from normkit.simulation import DEFAULT_SOC, record

KERNELS = Path(__file__).parents[2] / "op_kernel"
SYNC = re.compile(r"\b(PipeBarrier|SetFlag|WaitFlag|SyncAll|CrossCore\w+Flag|Fence)(<.*>)?\(")

# Beyond each case's own: many tiles a core, many batches a core, and rows wider than the Unified Buffer.
SHAPES = (
    (1, 30000, 40),
    (52800, 2, 3),
    (200, 3, 200),
    (1, 25, 70001),
    (2, 600, 1500),
    (3, 100, 9000),
    (2, 50, 30000),
    (2, 2, 700000),
    (1, 25, 100000),
)


class Workload(NamedTuple):
    case: Case
    shape: tuple[int, ...]
    dtype: torch.dtype

    def run(self, settings):
        with record(DEFAULT_SOC, settings) as recording:
            self.case.run(self.case.arguments(self.shape, self.dtype))
        return recording.launches


def find_syncs(workloads):
    """For each sync, the workloads that reach it, the smallest first; and for each flag, its partners."""
    reached, partners = defaultdict(list), defaultdict(set)
    for workload in sorted(workloads, key=lambda workload: torch.Size(workload.shape).numel()):
        for launch in workload.run({"list_syncs": 1}):
            for sync in launch.syncs:
                setter, _, waiter = sync.partition(" => ")
                if waiter:
                    partners[setter].add(waiter)
                    partners[waiter].add(setter)
                else:
                    reached[sync].append(workload)
    return reached, partners


def catch(sync, workloads, outright=False):
    """The first report that dropping the sync brings, or None."""
    for workload in workloads:
        try:
            workload.run({"drop_sync": sync, "drop_outright": int(outright)})
        except KernelFault as fault:
            return str(fault)
    return None


def unreached_lines(syncs):
    seen = {site for sync in syncs for site in re.findall(r"\S+:\d+", sync)}
    for path in sorted(KERNELS.rglob("*.*")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            code = line.split("//")[0]
            if SYNC.search(code) and "__aicore__" not in code and f"{path.name}:{number}" not in seen:
                yield f"{path.name}:{number}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="OP[/VARIANT]", help="default: every operator")
    names = parser.parse_args().cases
    print("finding the syncs; a run over every operator takes about a quarter of an hour", file=sys.stderr)
    reached, partners = find_syncs(
        Workload(case, shape, dtype)
        for case in select_cases(names)
        for shape, dtype in [
            *product(case.verify_shapes, (torch.bfloat16, torch.float32)),
            *product(SHAPES, [torch.bfloat16]),
        ]
    )
    print(f"dropping each of {len(reached)} syncs", file=sys.stderr)
    strict = {sync: catch(sync, workloads) for sync, workloads in sorted(reached.items())}
    missed = 0
    for sync, report in strict.items():
        if report is None and any(strict.get(partner) for partner in partners[sync]):
            report = catch(sync, reached[sync], outright=True)
        missed += report is None
        verdict = "NOT CAUGHT" if report is None else re.search(r": ([\w-]+) on core", report)[1]
        print(f"{verdict:<10} {sync}")
    unreached = [] if names else list(unreached_lines(reached))
    for line in unreached:
        print(f"NOT RUN    {line}")
    print(f"{len(reached) - missed} of {len(reached)} drops caught; {len(unreached)} syncs never ran")
    return int(bool(missed or unreached))


if __name__ == "__main__":
    sys.exit(main())
