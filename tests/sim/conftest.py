import struct
from pathlib import Path

import pytest
import torch

from normkit.kernel_file import KernelFile


@pytest.fixture(scope="session")
def machine():
    return KernelFile(Path(__file__).with_name("kernels") / "machine.cpp")


@pytest.fixture(scope="session")
def run_program(machine):
    """Runs steps (name, numbers...) on the kernel RunProgram."""
    names = ["load", "store", "abs", "get", "set", "raise", "wait", "V", "MTE2", "MTE3", "ALL", "SyncAll"]

    def run(steps, rounds=1, cores=1, floats=0):
        program = torch.tensor([[names.index(name), *numbers, 0, 0, 0][:4] for name, *numbers in steps])
        machine.launch(
            "RunProgram",
            {"program": program.int()},
            {"global": torch.zeros(64 * cores + floats)},
            cores=cores,
            tiling=struct.pack("2i", len(steps), rounds),
            workspace_bytes=0,
            in_place=["global"],
        )

    return run
