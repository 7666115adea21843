"""Runs the cpu backend on another processor, under qemu-user."""

import shutil
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from normkit import cpu, native

HERE = Path(__file__).parent
SERVER_SOURCE = HERE / "kernel_server.cpp"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} (Debian: qemu-user, g++-aarch64-linux-gnu)")


def build(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def link_server(compiler, kernels, server):
    build(compiler, SERVER_SOURCE, kernels, "-fopenmp", f"-Wl,-rpath,{kernels.parent}", "-o", server)


def arm_server(folder):
    """The command of a server with the kernels cross-compiled by their own CMake description."""
    compiler = "aarch64-linux-gnu-g++"
    require(compiler, "qemu-aarch64")
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    build(
        "cmake", "-S", HERE.parents[1] / "op_cpu", "-B", folder, f"-DCMAKE_CXX_COMPILER={compiler}", *target
    )
    build("cmake", "--build", folder)
    link_server(compiler, folder / cpu.PATH.name, folder / "server")
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a72", folder / "server"]


def old_x86_server(folder):
    """The command of a server with the installed library, on a processor without AVX."""
    require("qemu-x86_64")
    link_server("c++", cpu.PATH, folder / "server")
    return ["qemu-x86_64", "-cpu", "Nehalem", folder / "server"]


@contextmanager
def served_by(command, instruction_set):
    """Send the cpu backend's calls to the server; yields the instruction sets that it has."""
    with subprocess.Popen(
        [*command, instruction_set], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:

        def run(op_type, inputs, attrs, outputs):
            tensors = (*inputs, *outputs)
            server.stdin.write(struct.pack("32sqq", op_type.encode(), len(attrs), len(tensors)))
            server.stdin.write(cpu._pack_attributes(op_type, attrs))
            storages = []
            for tensor in tensors:
                if tensor is None or not tensor.numel():
                    server.stdin.write(struct.pack("q", 0))
                    continue
                storages.append(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy())
                offset = tensor.storage_offset() * tensor.element_size()
                server.stdin.write(
                    struct.pack("qq", storages[-1].size, offset) + cpu._pack_tensor(tensor)[8:]
                )
                server.stdin.write(storages[-1])
            server.stdin.flush()
            assert all(server.stdout.readinto(storage) == storage.size for storage in storages)

        with native.paused(), mock.patch.object(cpu, "run", side_effect=run) as served:
            yield tuple(server.stdout.readline().decode().split())
        assert served.called, "the calls went past the server"
