"""Drops each explicit sync of normkit's kernels in turn, and checks that the simulator notices.

A dropped flag is still set and waited for but orders nothing, so the catch must be a real hazard and
not an unpaired event. The exception is a flag that only primes or drains a loop's flag: it is removed
outright, provided that its partner was caught the strict way. Exits 1 if a drop goes unnoticed, or if no
workload reaches a sync in the sources.
"""

import argparse
import math
import re
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import torch

from normkit.aclnn import KernelFault, run_on_sim
from normkit.tools.cases import select_cases
from normkit.tools.cases.case import Sampler
from normkit.tools.simulation import DEFAULT_SOC, record

KERNELS = Path(__file__).parents[2] / "op_kernel"
SYNC = re.compile(r"\b(PipeBarrier|SetFlag|WaitFlag|SyncAll|CrossCore\w+Flag|Fence)(<.*>)?\(")
# CANN's guide asks for this flag after a GetValue. In the simulator such a read is over at once.
UNJUDGED = "S_V from measure.h"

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


class Ones(Sampler):
    """No sync depends on a value, and drawing millions of them would take most of the run."""

    def normal(self, shape=None, dtype=None, mean=0, std=1):
        return torch.ones(self.shape if shape is None else shape, dtype=dtype or self.dtype)


class Workload:
    def __init__(self, case, shape, dtype):
        self._case = case
        self._arguments = case.sample(Ones(shape, dtype))
        # Without values a Gather's source is unknown, so small workloads keep them.
        self._is_large = math.prod(shape) > 200_000

    def _run(self, settings):
        with record(DEFAULT_SOC, settings) as recording:
            self._call(self._case.operator, self._arguments)
        return recording.launches

    @staticmethod
    def _call(operator, arguments):
        if arguments[0].numel() > 0:
            operator(*arguments)
        else:  # Python answers an empty call itself, but a C caller's reaches the kernel
            inputs, attrs = arguments[: operator.input_count], arguments[operator.input_count :]
            run_on_sim(operator.op_type, inputs, attrs, operator.allocate(*arguments))

    def find_syncs(self):
        """For each sync that it reaches, the other ends of that flag."""
        partners = defaultdict(set)
        for launch in self._run({"list_syncs": 1, "timing_only": 1}):
            for sync in launch.syncs:
                ends = set(sync.split(" => "))
                for end in ends:
                    partners[end] |= ends - {end}
        return partners

    def catch(self, sync, outright=False):
        """The report that dropping the sync brings, or None."""
        try:
            self._run({"drop_sync": sync, "drop_outright": int(outright), "timing_only": int(self._is_large)})
        except KernelFault as fault:
            return str(fault)
        return None


def drop_each(runs):
    """For each sync, the first report that dropping it brings, or None. A caught one is not tried again."""
    strict, outright, tried = {}, {}, set()
    for case, shape, dtype in sorted(runs, key=lambda run: math.prod(run[1])):
        workload = Workload(case, shape, dtype)
        partners = workload.find_syncs()
        # Many cases take the same path through a kernel. The loss does more work for an ignored token.
        if (path := (shape, dtype, frozenset(partners), case.variant == "masked")) in tried:
            continue
        tried.add(path)
        for sync in partners:
            if not strict.get(sync) and not outright.get(sync):
                strict[sync] = workload.catch(sync)
        for sync, others in partners.items():
            if not strict[sync] and not outright.get(sync) and any(map(strict.get, others)):
                outright[sync] = workload.catch(sync, outright=True)
    return {sync: report or outright.get(sync) for sync, report in sorted(strict.items())}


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
    reports = drop_each(
        (case, shape, dtype)
        for case in select_cases(names)
        for shape, dtype in [
            *product(case.verify_shapes, (torch.bfloat16, torch.float32)),
            *product(SHAPES, [torch.bfloat16]),
            *[((1, 3, 0), torch.float32)] * (case.name == "row_norm/rms"),
        ]
    )
    for sync, report in reports.items():
        excuse = "not judged" if UNJUDGED in sync else "NOT CAUGHT"
        verdict = excuse if report is None else re.search(r": ([\w-]+) on core", report)[1]
        print(f"{verdict:<10} {sync}")
    judged = [report for sync, report in reports.items() if UNJUDGED not in sync]
    missed = judged.count(None)
    unreached = [] if names else list(unreached_lines(reports))
    for line in unreached:
        print(f"NOT RUN    {line}")
    print(f"{len(judged) - missed} of {len(judged)} drops caught; {len(unreached)} syncs never ran")
    return int(bool(missed or unreached or not reports))


if __name__ == "__main__":
    sys.exit(main())
