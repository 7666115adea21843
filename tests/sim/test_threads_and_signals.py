"""A simulated launch beside other threads, a fork and Ctrl-C."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import normkit
from normkit import aclnn
from normkit.backend import current_backend
from normkit.kernel_file import KernelFile


@pytest.fixture(scope="module")
def kernels():
    return KernelFile(Path(__file__).parent / "kernels/endless.cpp")


@pytest.fixture
def running():
    """A kernel sets this when it starts, and ends when it is cleared. At the latest, a timer does that."""
    flag = torch.zeros(1, dtype=torch.uint8)
    timer = threading.Timer(30, flag.zero_)
    timer.start()
    yield flag
    timer.cancel()


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored, and Python then sets no handler."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def once_set(flag, action):
    while not flag:
        time.sleep(0.01)
    return action()


def test_overlapping_blocks_keep_their_own_chip_and_launches():
    both_open, first_closed = threading.Barrier(2, timeout=30), threading.Event()

    def block(soc, launch_ns, closes_first):
        with normkit.simulate(soc, constants={"launch_ns": launch_ns, "argument_read_ns": 0}) as run:
            both_open.wait()
            normkit.rms_norm(torch.ones(2, 8), (8,))
            both_open.wait()
            assert closes_first or first_closed.wait(30)
            normkit.rms_norm(torch.ones(2, 8), (8,))
        first_closed.set()
        return [(launch.soc, round(launch.micros - launch.core_micros)) for launch in run.launches]

    before = current_backend(), aclnn.sim_library().ascsim_host_soc()
    for order in ((True, False), (False, True)):
        first_closed.clear()
        with ThreadPoolExecutor(2) as pool:
            seen = list(pool.map(block, ("Ascend910B3", "Ascend910B4"), (1000, 2000), order))
        assert seen == [[("Ascend910B3", 1)] * 2, [("Ascend910B4", 2)] * 2]
        assert (current_backend(), aclnn.sim_library().ascsim_host_soc()) == before


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("kernel", ["Calls", "Spins"])
def test_ctrl_c_stops_a_launch_and_the_next_one_runs(kernels, running, kernel):
    with ThreadPoolExecutor(1) as pool, normkit.simulate() as run:
        pool.submit(once_set, running, lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            kernels.launch(kernel, {"running": running}, {})
        assert running
        kernels.launch("Ends", {}, {})
    assert [launch.op for launch in run.launches] == ["Ends"]


def test_a_program_that_handles_ctrl_c_itself_keeps_its_launch(kernels, running):
    def interrupt_then_finish():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        running.zero_()

    heard = []
    previous = signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(once_set, running, interrupt_then_finish)
            kernels.launch("Calls", {"running": running}, {})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert heard


def test_a_child_forked_during_another_thread_s_launch_can_launch(kernels, running):
    with ThreadPoolExecutor(1) as pool:
        launch = pool.submit(kernels.launch, "Calls", {"running": running}, {})
        child = once_set(running, os.fork)
        if child == 0:
            launched = []
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                with normkit.simulate() as run:
                    kernels.launch("Ends", {}, {})
                launched = run.launches
            finally:
                os._exit(len(launched) != 1)
        assert os.waitpid(child, 0)[1] == 0
        assert not launch.done()
        running.zero_()
        launch.result()
