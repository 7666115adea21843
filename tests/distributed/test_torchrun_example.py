import os
from pathlib import Path

import pytest
from process_group import GROUP_SECONDS, LOOPBACK

from support import run_interpreter

EXAMPLE = Path(__file__).parents[2] / "examples" / "sequence_parallel.py"


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", *on_loopback]
    printed = run_interpreter(*torchrun, EXAMPLE, env=os.environ | LOOPBACK, timeout=GROUP_SECONDS)
    assert "out: (Shard(dim=1),), [2, 129, 384] on this rank" in printed
    assert "match one process" in printed
