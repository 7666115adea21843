"""Does the CPU time grow in step with the rows, once x is larger than the last-level cache?

Times bf16 forward plus backward at one size and at ten times the rows, and prints JSON. Needs 6 GB.
"""

import json
import sys
from dataclasses import asdict
from functools import partial

import torch

from normkit.tools.benchmark.measured import wrong_outputs
from normkit.tools.benchmark.timing import keep_freed_memory, time_interleaved
from normkit.tools.cases import select_cases
from normkit.tools.cases.case import Sampler, forward_backward
from normkit.tools.cli.info import describe_machine

SHAPE = (1, 16384, 3072)  # x is 101 MB.
FACTOR = 10


def main() -> int:
    keep_freed_memory()
    (case,) = select_cases(["ada_layer_norm/plain"])
    assert case.step is not None
    x, *rest = case.arguments(SHAPE, torch.bfloat16)
    dy = Sampler(SHAPE, x.dtype, seed=1).normal()
    small = partial(forward_backward, case.step.fused, case.trained((x, *rest)), [dy])
    large_x, large_dy = (tensor.repeat(1, FACTOR, 1) for tensor in (x, dy))
    large = partial(forward_backward, case.step.fused, case.trained((large_x, *rest)), [large_dy])

    # The large problem repeats the small one, so the small one's checked results are its oracle.
    if wrong := wrong_outputs(case.step_errors(case.step, (x, *rest), [dy])):
        sys.exit(f"wrong results: {', '.join(wrong)}")
    for one, many in zip(small(), large(), strict=True):
        if one.shape != many.shape:
            assert all(torch.equal(one, block) for block in many.chunk(FACTOR, 1))
        else:
            torch.testing.assert_close(many.float(), one.float() * FACTOR, rtol=2**-7, atol=1e-2)

    timings = time_interleaved({"small": small, "large": large}, rounds=15)
    times = {name: asdict(timing) for name, timing in timings.items()}
    print(
        json.dumps(
            {"machine": describe_machine(), "shape": SHAPE, "factor": FACTOR, "times": times}, indent=1
        )
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
