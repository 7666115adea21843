"""patch(model) takes over a norm module for what its forward computes, whatever it is called."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_same_in_float32, backpropagate, step
from tiny_models import QWEN3
from torch import nn

import normkit

WIDTH = 8


def inverse_rms(x, eps=0.1):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def module_of(forward, name="Anything"):
    module = type(name, (nn.Module,), {"forward": forward})()
    module.gain, module.lift = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(WIDTH))
    module.tiny, module.seen = 0.1, []
    return module


def narrows_for_its_weight(self, x):
    x = x * inverse_rms(x.float(), self.tiny)
    return self.gain * (x if self.gain.dtype == torch.float32 else x.to(self.gain.dtype))


NORMS = {
    "llama": lambda self, x: self.gain * (x.float() * inverse_rms(x.float(), self.tiny)).to(x.dtype),
    "gemma": lambda self, x: (x.float() * inverse_rms(x.float()) * (1.0 + self.gain.float())).type_as(x),
    "t5": narrows_for_its_weight,
    "no weight": lambda self, x: x * inverse_rms(x),
    "with a bias": lambda self, x: x * inverse_rms(x) * self.gain + self.lift,
    "functional": lambda self, x: F.rms_norm(x, x.shape[-1:], eps=self.tiny) * self.gain,
    "centred": lambda self, x: (x - x.mean(-1, True)) * inverse_rms(x - x.mean(-1, True)) * self.gain,
}


def counts_its_calls(self, x):
    self.tiny += 0.1
    return x * inverse_rms(x, self.tiny)


def keeps_its_input(self, x):
    self.seen.append(x)
    return x * inverse_rms(x)


def statistic_without_grad(self, x):
    with torch.no_grad():
        factor = inverse_rms(x)
    return x * factor


LOOK_ALIKES = {
    "clamped statistic": lambda self, x: (
        x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).clamp(min=0.9) + 0.1)
    ),
    "eps outside the root": lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1),
    "detached statistic": lambda self, x: x * inverse_rms(x).detach(),
    "statistic of .data": lambda self, x: x * inverse_rms(x.data),
    "statistic without grad": statistic_without_grad,
    "another axis": lambda self, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1),
}
MORE_THAN_A_NORM = {
    "clamped result": lambda self, x: (x * inverse_rms(x)).clamp(-1, 1),
    "doubled": lambda self, x: 2 * (x * inverse_rms(x)),
    "plus its input": lambda self, x: x * inverse_rms(x) + x,
    "depends on values": lambda self, x: x * inverse_rms(x) if x.sum() < 1e9 else x,
    "dropout": lambda self, x: F.dropout(x * inverse_rms(x)),
    "counts its calls": counts_its_calls,
    "keeps its input": keeps_its_input,
}


def results(module, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    module.zero_grad()
    output = module(x)
    backpropagate(output)
    return [output, x.grad, *(parameter.grad for parameter in module.parameters())]


def patched_and_stock(build):
    torch.manual_seed(0)
    module = build()
    torch.manual_seed(0)
    return module, build(), normkit.patch(module)


@pytest.mark.parametrize("name", NORMS)
def test_anyones_norm_becomes_one_operator(name, calls):
    module, stock, report = patched_and_stock(lambda: module_of(NORMS[name]))
    for x in (torch.randn(5, WIDTH), torch.randn(2, 3, 4, WIDTH).transpose(1, 2)):
        ours, theirs = results(module, x), results(stock, x)
        torch.testing.assert_close(ours, theirs)
        assert ours[0].stride() == theirs[0].stride()
    assert (len(calls), report.kinds.total(), report.skipped) == (2, 1, {})


@pytest.mark.parametrize("name", ["llama", "gemma", "t5"])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
def test_results_have_the_stock_dtype(name, weight_dtype, calls):
    module, stock, _ = patched_and_stock(lambda: module_of(NORMS[name]).to(weight_dtype))
    x = torch.randn(2, 3, WIDTH).bfloat16()
    torch.testing.assert_close(module(x), stock(x), rtol=0.02, atol=0.02)
    assert [(call["x"].dtype, call["out_dtype"]) for call in calls] == [(x.dtype, stock(x).dtype)]


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone_and_strict_raises_by_the_first_call(name, calls):
    module, stock, report = patched_and_stock(lambda: module_of(LOOK_ALIKES[name], "LlamaRMSNorm"))
    x = torch.randn(2, 3, WIDTH)
    torch.testing.assert_close(results(module, x), results(stock, x), rtol=0, atol=0)
    assert (calls, list(report.skipped)) == ([], [""])
    normkit.patch(module, strict=True)
    with pytest.raises(ValueError, match=r"patch\(strict=True\) cannot fuse"):
        module(x)


@pytest.mark.parametrize("name", MORE_THAN_A_NORM)
def test_what_else_a_norm_module_does_still_happens(name, calls):
    module, stock, _ = patched_and_stock(lambda: module_of(MORE_THAN_A_NORM[name], "LlamaRMSNorm"))
    x = torch.randn(2, 3, WIDTH)
    torch.testing.assert_close(results(module, x), results(stock, x))
    assert (module.tiny, len(module.seen), len(calls)) == (stock.tiny, len(stock.seen), 1)


@pytest.mark.parametrize("shape", [(WIDTH,), (3, WIDTH)])
def test_torchs_own_rms_norm_with_its_default_epsilon(shape, dtype, calls):
    module, stock, _ = patched_and_stock(lambda: nn.RMSNorm(shape, dtype=dtype))
    x = (1e-3 * torch.randn(2, 3, WIDTH)).to(dtype)
    torch.testing.assert_close(module(x), stock(x), rtol=0.02, atol=1e-3)
    assert len(calls) == 1


def test_a_norm_that_is_one_kernel_stays_but_its_casts_go(calls):
    def forward(self, x):
        return F.layer_norm(x.float(), [WIDTH], self.gain.float(), self.lift.float()).to(x.dtype)

    module, stock, report = patched_and_stock(lambda: module_of(forward))
    x = torch.randn(2, 3, WIDTH)
    assert torch.equal(module(x), stock(x))
    assert (calls, report.fused) == ([], {})
    torch.testing.assert_close(module(x.bfloat16()), stock(x.bfloat16()))
    assert [call["x"].dtype for call in calls] == [torch.bfloat16]
    assert report.fused == {"": "norm(x)"}


def test_each_call_follows_the_branch_that_the_stock_code_would_take(calls):
    def forward(self, x):
        normed = x * inverse_rms(x, self.tiny)
        return normed * self.gain if self.training and x.shape[1] < 5 else -normed

    module, stock, _ = patched_and_stock(lambda: module_of(forward))
    for tokens, training, eps in [(3, True, 0.1), (6, True, 0.1), (3, False, 0.1), (4, True, 5)]:
        module.training = stock.training = training
        module.tiny = stock.tiny = eps
        x = torch.randn(2, tokens, WIDTH)
        torch.testing.assert_close(module(x), stock(x))
    assert len(calls) == 4


def test_bad_input_gets_the_stock_error():
    module, stock, _ = patched_and_stock(lambda: nn.RMSNorm(WIDTH))
    with pytest.raises(RuntimeError) as expected:
        stock(torch.ones(2, 3))
    with pytest.raises(RuntimeError) as raised:
        module(torch.ones(2, 3))
    assert str(raised.value) == str(expected.value)


def test_a_model_can_be_patched_before_its_weights_exist(calls):
    with torch.device("meta"):
        module = module_of(NORMS["llama"])
    normkit.patch(module, strict=True)
    module.to_empty(device="cpu").load_state_dict((stock := module_of(NORMS["llama"])).state_dict())
    x = torch.randn(2, WIDTH)
    torch.testing.assert_close(module(x), stock(x))
    assert len(calls) == 1


def test_without_tracing_only_the_norms_are_fused(calls):
    model = QWEN3.model()
    stock, report = step(model, QWEN3.inputs()), normkit.patch(model, strict=True, trace=False)
    assert_same_in_float32(step(model, QWEN3.inputs()), stock)
    assert (report.kinds, len(calls)) == ({"norm(x)": 9}, 9)


def test_a_loaded_language_model_stays_patched_through_train_and_eval(tmp_path, calls):
    """transformers kernelizes it on each change of mode."""
    QWEN3.model().save_pretrained(tmp_path)
    model = type(QWEN3.model()).from_pretrained(tmp_path)
    normkit.patch(model, trace=False)
    for each in (model.train(), copy.deepcopy(model).eval()):
        step(each, QWEN3.inputs())
    assert len(calls) == 2 * 9
    normkit.unpatch(model)
    assert "train" not in vars(model)


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_kernels_library_takes_the_mapping(calls):
    kernels = pytest.importorskip("kernels")
    model = QWEN3.model()
    stock = step(model, QWEN3.inputs())
    with (
        kernels.use_kernel_mapping(normkit.kernel_mapping(), inherit_mapping=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # that other layers have no kernel
        kernels.kernelize(model, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, device="cpu")
    assert_same_in_float32(step(model, QWEN3.inputs()), stock)
    assert len(calls) == 9
    norm, x = model.model.norm, torch.randn(2, 32)
    torch.testing.assert_close(
        torch.compile(norm, backend="eager", fullgraph=True)(x), type(norm).forward(norm, x)
    )
    assert len(calls) == 10
