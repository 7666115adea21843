"""The virtual NPU's own behaviour, and the command line on it."""

import contextlib
import io
import json

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch import nn

from normkit.tools import cli


def in_place_on_a_view(x):
    x = x.clone()
    x[1:, ::2].mul_(2).add_(x[0, ::2])
    return x


def masked_store(x):
    x = x.clone()
    x[x > 0] = 7
    x[torch.tensor([0, 2])] += 1
    return x


def gradient_of(function):
    return lambda x: torch.autograd.grad(function(x.requires_grad_()).square().sum(), x)


def as_complex(x):
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


def convolve(x):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.GroupNorm(1, 2), nn.MaxPool2d(2))
    return layers.to(x.device)(x[None, None]) * x[0, :3]


PROGRAMS = [
    in_place_on_a_view,
    masked_store,
    lambda x: torch.add(x, 1, out=x.new_empty(0)),
    lambda x: x.sort(-1, descending=True)[:],
    lambda x: (x.nonzero(), x.argmax(), x.bfloat16().t().contiguous(), x.long(), x[:0].sum(0)),
    lambda x: torch.cat([x, torch.arange(8, device=x.device)[None]]).cumsum(0),
    lambda x: x * torch.tensor(2.0) + x.max().item(),
    lambda x: torch.zeros_like(x, device="cpu"),
    lambda x: (as_complex(x).conj() @ as_complex(x), as_complex(x).conj().imag.clone()),
    gradient_of(lambda x: torch.view_as_real(as_complex(x) * as_complex(x.detach().cos()))),
    gradient_of(convolve),
    gradient_of(lambda x: F.embedding(torch.tensor([1, 1, 3], device=x.device), x) @ x.t()),
    gradient_of(lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=x[:, :4] > -1)),
    gradient_of(lambda x: F.cross_entropy(x, torch.arange(4, device=x.device))),
]


def command_line(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert cli.main(arguments) == 0
    return printed.getvalue()


def check_pytorchs_operators_give_the_results_of_the_cpu():
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    for program in PROGRAMS:
        torch.testing.assert_close(program(x.npu()), program(x.clone()), check_device=False)


def check_random_numbers_follow_their_generator():
    def draw(seed):
        generator = torch.Generator("npu").manual_seed(seed)
        return [torch.randn(64, device="npu", generator=generator).cpu() for _ in range(2)]

    (first, second), (again, _), (other, _) = draw(1), draw(1), draw(2)
    assert torch.equal(first, again)
    assert not torch.equal(first, second)
    assert not torch.equal(first, other)
    assert set(F.dropout(torch.ones(64, device="npu"), 0.5).tolist()) == {0.0, 2.0}


def check_what_an_npu_refuses_is_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="npu") + torch.ones(3)


def check_an_operator_that_only_cann_has_fails_loudly():
    x = torch.ones(2, 8, device="npu")
    with pytest.raises(NotImplementedError, match=r"virtual NPU has no torch_npu\.npu_gemma_rms_norm"):
        torch_npu.npu_gemma_rms_norm(x, x[0])


def check_info_names_the_chip():
    report = json.loads(command_line("info", "--json"))
    assert report["backends"]["npu"] == {"usable": True, "reason": None}
    assert "Ascend910B3" in report["npu"]
    assert "virtual" in report["npu"]


def check_verify_takes_the_npu_unasked():
    report = json.loads(
        command_line("verify", "ada_layer_norm_grad", "--shape=2,5,48", "--dtype=bf16", "--json")
    )
    assert report["passed"]
    assert not report["skipped"]
    assert "npu" in {result["backend"] for result in report["results"]}


def check_bench_takes_the_npu_unasked_and_says_that_it_is_virtual():
    report = command_line("bench", "ada_layer_norm", "--shape=2,5,48", "--dtype=bf16", "--rounds=1")
    assert "a virtual Ascend910B3" in report
    assert "vs eager" in report
