"""The virtual NPU's own behaviour, and the command line on it."""

import contextlib
import io
import json
from functools import partial
from itertools import product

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


def assert_trains_as(on_npu, on_cpu, *inputs):
    """Compares the result and the gradients with those of float64 autograd."""
    results = []
    for function, moved in ((on_npu, torch.Tensor.npu), (on_cpu, torch.Tensor.double)):
        leaves = [moved(t).requires_grad_() for t in inputs]
        out = function(*leaves)
        results.append([t.cpu().float() for t in (out, *torch.autograd.grad(out.sin().sum(), leaves))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def check_swiglu_and_the_loss_train():
    torch.manual_seed(0)
    x, targets, weight = torch.randn(6, 10), torch.tensor([1, 9, -100, 0, 1, 4]), torch.rand(10)
    for dim in (0, -1):
        assert_trains_as(
            partial(torch_npu.npu_swiglu, dim=dim),
            lambda x, dim=dim: F.silu(x.chunk(2, dim)[0]) * x.chunk(2, dim)[1],
            x,
        )
    for reduction, weights, smoothing in (("mean", None, 0.0), ("sum", weight, 0.0), ("none", weight, 0.1)):
        options = {"reduction": reduction, "label_smoothing": smoothing}
        assert_trains_as(
            lambda x, w=weights, o=options: torch_npu.npu_cross_entropy_loss(
                x, targets.npu(), w if w is None else w.npu(), **o
            )[0],
            lambda x, w=weights, o=options: F.cross_entropy(
                x, targets, w if w is None else w.double(), **o
            ).view(-1),
            x,
        )


def check_fusion_attention_trains_in_each_layout_and_mode():
    torch.manual_seed(0)
    query, key, value = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 6)
    layouts = {
        "BNSD": lambda t: t,
        "BSND": lambda t: t.transpose(1, 2),
        "BSH": lambda t: t.transpose(1, 2).flatten(2),
        "SBH": lambda t: t.permute(2, 0, 1, 3).flatten(2),
        "TND": lambda t: t.transpose(1, 2).flatten(0, 1),
    }
    ones, compressed = (
        torch.ones(5, 7, dtype=torch.bool),
        torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu(),
    )
    seen = torch.rand(5, 7) < 0.7
    modes = [
        ({}, ones),
        ({"atten_mask": ~seen.npu()}, seen),
        ({"atten_mask": compressed, "sparse_mode": 2}, ones.tril()),
        ({"atten_mask": compressed, "sparse_mode": 3}, ones.tril(2)),
        (
            {"atten_mask": compressed, "sparse_mode": 4, "pre_tockens": 2, "next_tockens": 1},
            ones.tril(3).triu(),
        ),
    ]
    for (name, laid_out), (options, mask) in product(layouts.items(), modes):
        ends = {"actual_seq_qlen": (5, 10), "actual_seq_kvlen": (7, 14)} if name == "TND" else {}
        fused = partial(
            torch_npu.npu_fusion_attention, head_num=4, input_layout=name, scale=0.3, **options, **ends
        )
        plain = partial(F.scaled_dot_product_attention, attn_mask=mask, scale=0.3, enable_gqa=True)
        assert_trains_as(
            lambda *qkv, f=fused, laid_out=laid_out: f(*map(laid_out, qkv))[0],
            lambda *qkv, f=plain, laid_out=laid_out: laid_out(f(*qkv)),
            *(query, key, value),
        )
    with pytest.raises(NotImplementedError, match="takes no keep_prob below 1"):
        torch_npu.npu_fusion_attention(query.npu(), key.npu(), value.npu(), 4, "BNSD", keep_prob=0.9)


def check_qwen3_moe_trains_with_its_default_experts():
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.Qwen3MoeConfig(vocab_size=32, num_hidden_layers=1, **sizes, **heads)
    tokens, results = torch.randint(32, (2, 6)), []
    for device in ("npu", "cpu"):
        torch.manual_seed(0)
        model = transformers.Qwen3MoeForCausalLM(config).to(device)
        loss = model(tokens.to(device), labels=tokens.to(device)).loss
        results.append([t.cpu() for t in (loss, *torch.autograd.grad(loss, list(model.parameters())))])
    torch.testing.assert_close(*results)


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
