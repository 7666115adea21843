"""Every operator from several threads at once, and in a DataLoader's worker processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_calls import cases_of

import normkit
from normkit.ops import OPERATORS
from support import same_bits

THREADS = 4
CASES = [cases_of(operator)[0] for operator in OPERATORS]
kernel_backends = pytest.mark.parametrize("backend", ["cpu", "sim"], indirect=True)


def run_case(index, seed=0):
    # Large enough for the CPU kernels to start their own threads.
    case = CASES[index]
    return case.run(case.arguments((2, 40, 520), torch.bfloat16, seed=seed))


@kernel_backends
def test_threads_get_the_bits_that_they_would_alone(backend):
    together = threading.Barrier(THREADS, timeout=120)

    def run_all(seed, wait=lambda: None):
        return [(wait(), run_case(index, seed))[1] for index in range(len(CASES))]

    with ThreadPoolExecutor(THREADS) as pool:
        at_once = list(pool.map(lambda seed: run_all(seed, together.wait), range(THREADS)))
    for seed, results in enumerate(at_once):
        assert all(map(same_bits, results, run_all(seed)))


def test_a_refusal_reaches_only_the_thread_that_caused_it():
    def refuse(axis):
        x = torch.ones(2, 3)
        for _ in range(200):
            with pytest.raises(ValueError, match=rf"^[^\n]*got {axis}\n[^\n]*$"):
                normkit.aclnn.run_on_sim("NkLogSoftmaxV2", [x], [[axis]], [torch.empty_like(x)])

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(refuse, range(10, 10 + THREADS)))


@kernel_backends
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")
def test_forked_dataloader_workers(backend):
    # The parent runs first, so that the workers inherit whatever threads and locks it has used.
    in_parent = [run_case(index) for index in range(len(CASES))]
    loader = torch.utils.data.DataLoader(
        range(len(CASES)),
        None,
        num_workers=2,
        collate_fn=run_case,
        multiprocessing_context="fork",
        timeout=120,
    )
    for results, expected in zip(loader, in_parent, strict=True):
        # A worker has one thread, which adds in another order.
        torch.testing.assert_close(tuple(results), expected)
