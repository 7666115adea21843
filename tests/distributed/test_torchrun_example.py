import os
import subprocess
import sys
from pathlib import Path

from process_group import GROUP_SECONDS, LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "sequence_parallel.py"


def test_the_example_runs_under_torchrun():
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *on_loopback, EXAMPLE]
    done = subprocess.run(
        command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=GROUP_SECONDS
    )
    assert done.returncode == 0, done.stderr
    assert "out: (Shard(dim=1),), [2, 129, 384] on this rank" in done.stdout
    assert "match one process" in done.stdout
