"""normkit.nn.SyncBatchNorm on several ranks, against float64 batch norm of the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from process_group import Scenarios, expect_collectives
from torch import nn

import normkit
from normkit.accuracy import measure_error
from normkit.nn import SyncBatchNorm
from support import randn, same_bits

SCENARIOS = Scenarios()


def my_part(whole, sizes=None):
    """By default the ranks are unequal, and of four the second is empty."""
    sizes = sizes or {2: (5, 2), 4: (3, 0, 1, 3)}[dist.get_world_size()]
    return whole.split(sizes)[dist.get_rank()]


def summed(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def assert_right(name, actual, exact):
    error = measure_error(actual, exact)
    assert error.passed, f"{name}: {error}"


def assert_same_on_all_ranks(tensor):
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert same_bits([tensor], [first])


def modules(rank, channels, **options):
    kind = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[rank]
    plain = kind(channels, **options)
    for parameter in plain.parameters():
        nn.init.normal_(parameter, 1.0, 0.5)
    return SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)), plain.double()


def check_step(ours, exact, x, sizes=None):
    dy = randn(*x.shape, dtype=x.dtype)
    exact_x, mine = x.double().contiguous().requires_grad_(), my_part(x, sizes).detach().requires_grad_()
    exact.zero_grad()
    ours.zero_grad()
    exact_y = exact(exact_x)
    exact_y.backward(dy.double())
    with expect_collectives(allgather=int(ours.training)):
        y = ours(mine)
    with expect_collectives(allreduce=int(ours.training)):
        y.backward(my_part(dy, sizes))

    results = [(name, summed(p.grad), exact.get_parameter(name).grad) for name, p in ours.named_parameters()]
    for name, buffer in ours.named_buffers():
        assert_same_on_all_ranks(buffer)
        results.append((name, buffer.float(), exact.get_buffer(name)))
    results += [("y", y, my_part(exact_y, sizes)), ("grad", mine.grad, my_part(exact_x.grad, sizes))]
    for result in results:
        assert_right(*result)
    assert (y.dtype, y.shape) == (x.dtype, mine.shape)
    return y


@SCENARIOS.add(
    rank2=((7, 5),),
    rank3=((7, 5, 9),),
    rank4=((7, 5, 3, 4),),
    rank5=((7, 5, 2, 3, 4),),
    cumulative=((7, 5, 9), {"momentum": None}),
    no_affine=((7, 5, 9), {"affine": False, "momentum": 0.7, "eps": 0.1}),
    no_running=((7, 5, 9), {"track_running_stats": False}),
    bf16_data=((7, 5, 3, 4), None, torch.bfloat16),
    float64=((7, 5, 9), {"dtype": torch.float64}, torch.float64),
)
def sync_batch_norm_trains(shape, options=None, dtype=torch.float32):
    ours, exact = modules(len(shape), shape[1], **options or {})
    for step in range(3):
        check_step(ours, exact, randn(*shape, dtype=dtype, mean=step, std=2.0))


@SCENARIOS.add()
def sync_batch_norm_evaluates_alone():
    ours, exact = modules(4, 5)
    check_step(ours, exact, randn(7, 5, 3, 4, mean=1.0))
    check_step(ours.eval(), exact.eval(), randn(7, 5, 3, 4))


@SCENARIOS.add(images=((7, 5, 3, 4), torch.channels_last), volumes=((7, 5, 2, 3, 4), torch.channels_last_3d))
def sync_batch_norm_keeps_channels_last(shape, memory_format):
    y = check_step(*modules(len(shape), 5), randn(*shape).contiguous(memory_format=memory_format))
    assert y.is_contiguous(memory_format=memory_format)


@SCENARIOS.add(ranks=[2], backends=["cpu"])
def sync_batch_norm_of_swapped_axes_beside_one_of_size_1():
    check_step(*modules(4, 6), randn(7, 7, 6, 1).transpose(1, 2))


@SCENARIOS.add(thousand=(1e3,), hundred_thousand=(1e5,))
def sync_batch_norm_of_a_mean_of_many_deviations(mean):
    check_step(*modules(3, 5, momentum=1.0), randn(7, 5, 50, mean=mean))


@SCENARIOS.add(ranks=[2], backends=["cpu"], float32=(torch.float32,), float16=(torch.float16,))
def sync_batch_norm_of_an_outlier_in_the_first_place(dtype):
    x = randn(7, 5, 20000, dtype=dtype)
    x[[0, 5], :, 0] = 6e4
    check_step(*modules(3, 5, momentum=1.0), x)


@SCENARIOS.add(ranks=[2], backends=["cpu"], float32=(torch.float32,), bfloat16=(torch.bfloat16,))
def sync_batch_norm_of_many_samples(dtype):
    check_step(*modules(4, 4), randn(7, 4, 200, 200, dtype=dtype, mean=2.0))


@SCENARIOS.add(ranks=[2])
def sync_batch_norm_with_an_empty_rank():
    module = SyncBatchNorm(1, eps=1e-6)
    x = my_part(torch.tensor([[1.0], [3.0]]), (0, 2)).requires_grad_()
    y = module(x)
    y.sum().backward()
    assert y.flatten().tolist() == pytest.approx([[], [-1, 1]][dist.get_rank()], abs=1e-5)
    assert (module.running_mean.item(), module.running_var.item()) == pytest.approx((0.2, 1.1))
    assert x.grad.shape == x.shape
    assert module.bias.grad.item() == len(x)


@SCENARIOS.add(ranks=[2])
def sync_batch_norm_of_no_sample_and_of_one():
    module = SyncBatchNorm(1)
    for values, sizes, mean in ([], (0, 0), 0.0), ([5.0], (1, 0), 0.5):
        x = my_part(torch.tensor(values).view(-1, 1), sizes).requires_grad_()
        y = module(x)
        y.sum().backward()
        assert y.tolist() == x.grad.tolist() == [[0]] * len(x)
        assert (module.running_mean.item(), module.running_var.item()) == pytest.approx((mean, 1))


@SCENARIOS.add(ranks=[2])
def sync_batch_norm_counts_past_float16():
    module = SyncBatchNorm(1).half()
    x = torch.tensor([-1.0, 1.0]).repeat(35000).view(-1, 1).half().requires_grad_()
    y = module(x)
    y.backward(x.detach() / 1024)
    assert torch.equal(y, x)
    assert (module.running_mean.item(), module.running_var.item()) == (0, 1)
    assert module.weight.grad.item() == pytest.approx(70000 / 1024, rel=1e-3)
    assert x.grad.abs().max() < 1e-6


@SCENARIOS.add(ranks=[2], backends=["sim"])
def sync_batch_norm_runs_the_three_kernels_and_keeps_only_x():
    x, saved = randn(4, 5, 9, dtype=torch.bfloat16).requires_grad_(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with normkit.simulate() as run, hooks:
        SyncBatchNorm(5)(x).relu_().sum().backward()
    names = [launch.op.removeprefix("NkSyncBatchNorm") for launch in run.launches]
    assert names == ["GatherStats", "BackwardReduce", "BackwardElemt"]
    # The last is the ReLU's.
    assert [t.data_ptr() for t in saved[:-1] if t.numel() > 5] == [x.data_ptr()]


@SCENARIOS.add(ranks=[2], backends=["cpu"])
def sync_batch_norm_refuses_and_stays_usable():
    ours, exact = modules(3, 5)
    with pytest.raises(ValueError, match=r"input must have 5 channels on axis 1, got \[2, 4, 3\]"):
        ours(randn(2, 4, 3))
    with pytest.raises(TypeError, match="input must be float32"):
        ours(torch.ones(2, 5, dtype=torch.int64))
    check_step(ours, exact, randn(7, 5, 3))
    x = randn(2, 5).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ours(x).sum(), x, create_graph=True)


@SCENARIOS.add(ranks=[2], backends=["cpu"])
def sync_batch_norm_of_a_constant_input_needs_no_backward_collective():
    ours, exact = modules(3, 5)
    x = randn(7, 5, 3)
    exact(x.double()).pow(3).sum().backward()
    loss = ours(my_part(x)).pow(3).sum()
    with expect_collectives():
        loss.backward()
    assert_right("weight", summed(ours.weight.grad), exact.weight.grad)


@SCENARIOS.add(ranks=[4], backends=["cpu"])
def sync_batch_norm_keeps_to_its_group():
    group, _ = dist.new_subgroups(2)
    x = randn(4, 3, 5, mean=1.0)
    pair = dist.get_rank() // 2
    y = SyncBatchNorm(5, process_group=group)(x[dist.get_rank()])
    exact = nn.BatchNorm1d(5).double()(x[2 * pair : 2 * pair + 2].flatten(0, 1).double())
    assert_right("y", y, exact.chunk(2)[dist.get_rank() % 2])


@SCENARIOS.add(ranks=[2], backends=["cpu"])
def sync_batch_norm_compiles_whole():
    ours, exact = modules(4, 5)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    x, dy = randn(7, 5, 3, 4, mean=1.0), randn(7, 5, 3, 4)
    exact_x, mine = x.double().requires_grad_(), my_part(x).requires_grad_()
    exact(exact_x).backward(dy.double())
    compiled(mine).backward(my_part(dy))
    assert_right("grad", mine.grad, my_part(exact_x.grad))
    assert_right("running_var", ours.running_var, exact.running_var)


@SCENARIOS.add(ranks=[2])
def sync_batch_norm_under_ddp():
    plain = nn.Sequential(nn.Conv2d(3, 5, 1, bias=False), nn.BatchNorm2d(5), nn.ReLU(inplace=True))
    ours = nn.parallel.DistributedDataParallel(SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    x = randn(8, 3, 4, 4)
    plain.double()(x.double()).pow(3).mean().backward()
    ours(my_part(x, (4, 4))).pow(3).mean().backward()
    for name, parameter in ours.module.named_parameters():
        assert_right(name, parameter.grad, plain.get_parameter(name).grad)
