"""Compare the simulator's cycle model with timings that CANN publishes for real chips.

The silicon figures are from the README files of add_high_performance, data_copy and bank_conflict_ub in
CANN's asc-devkit (examples/01_simd_cpp_api/05_best_practices), and from hicann/cann-bench's timings of
Sigmoid. Exits 1 if a row that the model claims to cover is more than 15% off.
"""

import struct
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch

from normkit.kernel_file import KernelFile
from normkit.tools.simulation import Launch, record

SOC, CYCLES_PER_MICRO = "Ascend910B1", 1850
TOLERANCE = 0.15
KIB = 1024


class Row(NamedTuple):
    kernel: str
    measure: str
    silicon: float
    model: float
    is_covered: bool = True

    @property
    def error(self) -> float:
        return self.model / self.silicon - 1


def model(
    kernels: KernelFile, entry: str, tensors: dict[str, torch.Tensor], cores: int, *plan: int, soc: str = SOC
) -> Launch:
    inputs = {name: tensor for name, tensor in tensors.items() if name != "z"}
    outputs = {name: tensor for name, tensor in tensors.items() if name == "z"}
    # A profiler took the published figures, from one kernel at a time.
    with record(soc, {"timed_alone": 1, "timing_only": int(entry in ("load", "stream"))}) as run:
        kernels.launch(entry, inputs, outputs, cores=cores, tiling=struct.pack(f"{len(plan)}I", *plan))
    return run.launches[0]


def add_rows(kernels: KernelFile) -> Iterator[Row]:
    side = 8192
    x, y = (torch.randn(side * side // 64 + 1).half().repeat(64)[: side * side] for _ in range(2))
    tensors = {"x": x, "y": y, "z": torch.empty_like(x)}
    exact = x + y
    plain = [32 * KIB * buffer for buffer in range(6)]
    apart = [0, 32512, 128 * KIB, 64 * KIB, 64 * KIB + 32512, 128 * KIB + 32512]
    for name, cores, tile, slots, bypass, addresses, total, vector in (
        ("1 core, 8 KiB tiles", 1, 4096, 1, False, plain, 6909.6, 761.7),
        ("8 KiB tiles", 48, 4096, 1, False, plain, 306.6, 15.9),
        ("32 KiB tiles", 48, 16384, 1, False, plain, 268.5, 12.8),
        ("double buffer", 48, 16384, 2, False, plain, 264.0, 12.8),
        ("L2 bypass", 48, 16384, 2, True, plain, 187.7, 12.8),
        ("L2 bypass, no bank conflict", 48, 16256, 2, True, apart, 184.5, 7.0),
    ):
        launch = model(kernels, "add", tensors, cores, side, side, tile, slots, bypass, *addresses)
        if not torch.equal(tensors["z"], exact):
            raise SystemExit(f"Add with {name} gave wrong values")
        yield Row(f"Add, {name}", "total us", total, launch.micros)
        yield Row(f"Add, {name}", "vector us", vector, launch.busy_micros["vector"])


def load_rows(kernels: KernelFile) -> Iterator[Row]:
    side = 12288
    x = torch.empty(side * side, dtype=torch.float16)
    for name, columns, tile_rows, tile_columns, panels, passes, total in (
        ("1 x 128 B", side, 1, 64, 1, 1, 564.8),
        ("64 x 128 B", side, 64, 64, 1, 1, 233.5),
        ("64 x 2 KiB", side, 64, 1024, 1, 1, 215.8),
        ("odd pitch", side - 1, 64, 1024, 1, 1, 275.3),
        ("four times, no L2 hits", side, 64, 1024, 1, 4, 828.1),
        ("four times, 75% L2 hits", side, 64, 1024, 4, 4, 365.7),
    ):
        launch = model(kernels, "load", {"x": x}, 48, side, columns, tile_rows, tile_columns, panels, passes)
        if launch.gm_bytes != passes * side * columns * 2:
            raise SystemExit(f"Load with {name} moved {launch.gm_bytes} bytes")
        yield Row(f"Load, {name}", "total us", total, launch.micros)


def stream_rows(kernels: KernelFile) -> Iterator[Row]:
    tile = 8192
    for megabytes, total in ((8, 5.9), (34, 18.1), (84, 36.1), (199, 100.1), (268, 142.2), (537, 360.2)):
        tiles = megabytes * 10**6 // (8 * tile)
        tensors = {name: torch.empty(tiles * tile) for name in "xz"}
        launch = model(kernels, "stream", tensors, 48, tiles, tile, soc="Ascend910B2")
        yield Row(f"Stream, {megabytes} MB", "total us", total, launch.micros, megabytes > 8)


def bank_rows(kernels: KernelFile) -> Iterator[Row]:
    cycles_per_tick = CYCLES_PER_MICRO / 50 / 1000  # published: ticks of a 50 MHz counter for 1000 Adds
    for name, plan, ticks in (
        ("apart", (0, 0x10100, 0x20000, 1, 8), 2390),
        ("sources in one bank", (0, 0x4000, 0x10000, 1, 8), 4167),
        ("sources in one group", (0, 0x10000, 0x14100, 1, 8), 4167),
        ("dst in step with src0", (0, 0x10100, 0x4000, 1, 8), 2389),
        ("dst a block out of step", (0, 0x10100, 0x4020, 1, 8), 3751),
        ("in place", (0, 0x10100, 0x10100, 1, 8), 2390),
        ("broadcast, colliding", (0, 0x10100, 0x10100, 0, 1), 3584),
        ("broadcast, apart", (0, 0x10100, 0x10100, 0, 8), 2389),
    ):
        cycles = model(kernels, "banks", {}, 1, *plan).busy_micros["vector"] * CYCLES_PER_MICRO
        yield Row(f"Banks, {name}", "cycles", ticks * cycles_per_tick, cycles)


def main() -> int:
    kernels = KernelFile(Path(__file__).with_name("kernels.cpp"))
    print("| Kernel | Measure | Silicon | Modelled | Error |\n|---|---|--:|--:|--:|")
    groups = [list(rows(kernels)) for rows in (add_rows, load_rows, stream_rows, bank_rows)]
    for row in chain(*groups):
        note = "" if row.is_covered else " (outside the claim)"
        figures = f"{row.silicon:.1f} | {row.model:.1f} | {row.error:+.0%}{note}"
        print(f"| {row.kernel} | {row.measure} | {figures} |")
    print("\n| Kernel | Timings | Mean error | Worst |\n|---|--:|--:|--:|")
    for group in groups:
        errors = [row.error for row in group]
        figures = f"{mean(map(abs, errors)):.1%} | {max(errors, key=abs):+.0%}"
        print(f"| {group[0].kernel.split(',')[0]} | {len(group)} | {figures} |")
    return int(any(row.is_covered and abs(row.error) > TOLERANCE for row in chain(*groups)))


if __name__ == "__main__":
    sys.exit(main())
