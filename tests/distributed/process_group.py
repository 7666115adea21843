"""Runs scenarios on real processes that talk over gloo on loopback.

A process takes seconds to import torch, so one launcher imports it and forks the ranks, and each group runs
all of its scenarios in turn.
"""

import datetime
import gc
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import normkit

COLLECTIVE_SECONDS = 120
GROUP_SECONDS = 600
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class Scenarios(dict):
    """Functions that every rank runs, by name."""

    def add(self, ranks=(2, 4), backends=("cpu", "sim"), **variants):
        """Each variant is a name with the arguments to pass."""

        def register(function):
            for size in ranks:
                for backend in backends:
                    for variant, args in (variants or {"": ()}).items():
                        name = "-".join(filter(None, (function.__name__, variant, backend, f"{size}ranks")))
                        self[name] = size, backend, partial(function, *args)
            return function

        return register


class _CollectiveCounter(TorchDispatchMode):
    KINDS = ("allgather", "allreduce", "reducescatter", "alltoall", "broadcast", "scatter", "send", "recv")

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and its collectives then come here.
        if "c10d" in func.namespace or func.namespace == "_dtensor":
            name = func.name().replace("_", "")
            self.counts.update([kind for kind in self.KINDS if kind in name][:1])
        return func(*args, **(kwargs or {}))


@contextmanager
def expect_collectives(**expected):
    with _CollectiveCounter() as counter:
        yield
    assert counter.counts == Counter(expected), f"expected {expected}, saw {dict(counter.counts)}"


def run_group(modules, size, names, folder):
    """For each scenario that ran, what each rank said of it: a traceback, or "" if it passed."""
    command = [sys.executable, __file__, json.dumps([modules, size, names, str(folder)])]
    paths = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    environment = os.environ | LOOPBACK | {"PYTHONPATH": paths}
    with subprocess.Popen(command, env=environment, start_new_session=True) as launcher:
        try:
            launcher.wait(GROUP_SECONDS)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
            raise
    reports = {}
    for path in sorted(folder.glob("rank*.jsonl")):
        for name, report in map(json.loads, path.read_text().splitlines()):
            reports.setdefault(name, []).append(report)
    return reports


def load_scenarios(modules):
    return {
        name: entry for module in modules for name, entry in importlib.import_module(module).SCENARIOS.items()
    }


def _run_rank(rank, size, scenarios, folder):
    timeout = datetime.timedelta(seconds=COLLECTIVE_SECONDS)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    with open(f"{folder}/rank{rank}.jsonl", "w", buffering=1) as reports:
        for name, (_, backend, function) in scenarios.items():
            torch.manual_seed(0)
            report = ""
            try:
                with normkit.use_backend(backend):
                    function()
            except BaseException:
                report = f"rank {rank}: {traceback.format_exc()}"
            print(json.dumps([name, report]), file=reports)
            dist.barrier()
    dist.destroy_process_group()


def _launch(modules, size, names, folder):
    known = load_scenarios(modules)
    scenarios = {name: known[name] for name in names}
    importlib.import_module("torch._inductor.compile_fx")  # once, and not in each rank that compiles
    gc.freeze()  # A collection in a rank would copy every page that it shares with the launcher.
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_run_rank, args=(rank, size, scenarios, folder)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    _launch(*json.loads(sys.argv[1]))
