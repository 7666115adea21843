"""What is no tensor arithmetic runs as the stock Python, once, and what leaves a graph behaves as stock."""

import copy
import gc
import warnings
import weakref
from functools import lru_cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparison import assert_same_in_float32, backpropagate, step
from small_models import RMSNorm, both, model_of
from tiny_models import FAMILIES, QWEN3, LanguageModel, enable_checkpointing, predict
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import normkit

pytestmark = pytest.mark.filterwarnings("error:normkit")


def rows(dtype=torch.float32, tokens=5):
    torch.manual_seed(1)
    return torch.randn(2, tokens, 8).to(dtype).requires_grad_()


def gradients(model, dtype=torch.float32):
    x = rows(dtype)
    model.zero_grad()
    backpropagate(output := model(x))
    return [output, x.grad, *(parameter.grad for parameter in model.parameters())]


def modes():
    return (
        *(torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.backends.cuda.flash_sdp_enabled()),
        (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
    )


def ends_without_autocast(self, x):
    x = x + self.linear(self.norm(x))
    with torch.autocast("cpu", enabled=False):
        return self.linear(x.float())


def test_a_recomputation_that_stops_inside_an_autocast_region_still_learns(calls):
    def losses(model):
        optimizer, found = torch.optim.SGD(model.parameters(), 0.2), []
        for _ in range(8):
            with torch.autocast("cpu", torch.bfloat16):
                found.append(checkpoint(model, rows(), use_reentrant=False).square().mean())
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(found), modes()

    (stock, stock_modes), (patched, patched_modes) = both(ends_without_autocast, losses)
    assert calls
    assert patched_modes == stock_modes
    assert patched[-1] < patched[0] / 2
    torch.testing.assert_close(patched, stock, rtol=0.05, atol=0)


@pytest.mark.parametrize(
    "region", [torch.no_grad, partial(torch.autocast, "cpu"), partial(sdpa_kernel, SDPBackend.MATH)]
)
def test_an_exception_inside_a_region_leaves_it(region, calls):
    def forward(self, x, index):
        x = self.norm(x)
        with region():
            return self.linear(x)[index]

    model, before = model_of(forward), modes()
    normkit.patch(model)
    with pytest.raises(IndexError):
        model(rows(), torch.tensor([7]))
    assert len(calls) == 1
    assert modes() == before


def test_the_blocks_own_except_clause_catches_what_an_operator_raises(calls):
    def forward(self, x):
        x = self.norm(x)
        try:
            return torch.linalg.cholesky(-x[:, :5, :5].abs())
        except RuntimeError:
            return 2 * x

    torch.testing.assert_close(*both(forward, gradients))
    assert calls


@pytest.mark.parametrize("switch", ["TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE", "stance"])
def test_with_dynamo_switched_off_a_block_runs_once(switch, monkeypatch, calls):
    model, prompt = QWEN3.model(), QWEN3.inputs()["input_ids"]
    model.model.norm = nn.RMSNorm(32)
    generate = partial(model.generate, prompt, max_new_tokens=3, use_cache=True, return_dict_in_generate=True)
    stock, report = generate(do_sample=False), normkit.patch(model, strict=True)
    monkeypatch.setenv(switch, "1")
    with (
        torch._dynamo.config.patch(disable=switch == "TORCH_COMPILE_DISABLE"),  # It is read at import.
        torch.compiler.set_stance("force_eager" if switch == "stance" else "default"),
    ):
        patched = generate(do_sample=False)
    assert torch.equal(patched.sequences, stock.sequences)
    caches = [output.get("cache") or output.past_key_values for output in (patched, stock)]
    assert [cache.get_seq_length() for cache in caches] == [8, 8]
    assert (len(calls), report.fused) == (3, {"model.norm": "norm(x)"})
    assert report.skipped["model.layers.0"] == "Dynamo is switched off"


def test_a_pass_has_the_same_bits_with_and_without_gradients_or_a_cache():
    model, tokens = QWEN3.model(torch.bfloat16), QWEN3.inputs()["input_ids"]
    normkit.patch(model)
    enable_checkpointing(model)
    model(tokens, labels=tokens).loss.backward()
    model.eval().generate(tokens, max_new_tokens=3, use_cache=True)
    with torch.no_grad():
        old = model(tokens, torch.ones_like(tokens), use_cache=True).logits
    assert torch.equal(model.train()(tokens, torch.ones_like(tokens)).logits, old)


def halved_by_a_hook(self, x):
    total = x + self.linear(x)
    normed = self.norm(total)
    total.register_hook(lambda grad: grad / 2)
    return normed + total


def returns_the_sum(self, x):
    total = x + self.linear(x)
    return total, self.norm(total)


def returns_the_wide_copy(self, x):
    wide = x.bfloat16().float()
    return wide, F.layer_norm(wide, [8]) * (1 + self.norm.weight)


def test_a_hook_on_a_residual_sum_sees_its_whole_gradient(calls):
    torch.testing.assert_close(*both(halved_by_a_hook, gradients))
    assert calls


@pytest.mark.parametrize("forward", [returns_the_sum, returns_the_wide_copy])
def test_what_a_block_returns_is_on_the_way_of_its_norms_gradient(forward, calls):
    def through_the_first(model):
        first, normed = model(rows())
        return torch.autograd.grad(normed.sin().sum(), first)

    torch.testing.assert_close(*both(forward, through_the_first))
    assert calls


@pytest.mark.parametrize("returned", [lambda total: total, lambda total: 2 * total])
def test_a_sum_of_frozen_tensors_needs_no_gradient(returned, calls):
    def forward(self, x, y):
        total = x + y
        return self.norm(total), returned(total)

    needs = both(forward, lambda model: [out.requires_grad for out in model(*torch.randn(2, 2, 5, 8))])
    assert needs == ([True, False], [True, False])
    assert calls


def adds_to_the_sum(self, x):
    total = x + self.linear(x)
    total += self.linear(self.extra(total))
    return total


def returns_a_view_of_the_sum(self, x):
    total = x + self.linear(x)
    return self.norm(total), total.view(x.shape)


@pytest.mark.parametrize("forward", [adds_to_the_sum, returns_a_view_of_the_sum])
def test_a_residual_sum_may_be_changed_after_its_norm(forward, calls):
    def run(model):
        output = model.bfloat16()(x := rows(torch.bfloat16))
        backpropagate(output[1].add_(output[0]) if isinstance(output, tuple) else output)
        return x.grad

    torch.testing.assert_close(*both(forward, run, partial(nn.RMSNorm, 8)), rtol=0.03, atol=0.03)
    assert [call["y"] is not None for call in calls] == [True]


def test_a_failed_assert_raises_what_it_does_in_stock_code(calls):
    def forward(self, x):
        assert (self.norm(x) > 100).all(), "too small"

    normkit.patch(model := model_of(forward))
    with pytest.raises(AssertionError, match="too small"):
        model(rows())
    assert calls


def test_calls_that_no_pattern_reads_keep_their_keywords(calls):
    def forward(self, x):
        steps, zeros = torch.full([8], 0.01), torch.zeros(8, dtype=torch.int32)
        weight = torch.fake_quantize_per_channel_affine(
            self.linear.weight, steps, zeros, axis=0, quant_min=-128, quant_max=127
        )
        return F.linear(self.norm(x), weight).swapaxes(axis0=0, axis1=1)

    torch.testing.assert_close(*both(forward, gradients))
    assert calls


class Cube(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return Cube.factor * 3 * ctx.saved_tensors[0] ** 2 * grad


def test_a_users_autograd_function_runs_as_it_is_written(monkeypatch, calls):
    def penalised(model):
        monkeypatch.setattr(Cube, "factor", 1.0)
        output = model(x := rows())
        monkeypatch.setattr(Cube, "factor", 0.5)
        (first,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), [x, *model.parameters()], allow_unused=True)

    stock, patched = both(lambda self, x: self.norm(Cube.apply(self.linear(self.norm(x)))), penalised)
    torch.testing.assert_close(patched, stock, rtol=1e-4, atol=1e-4)
    assert len(calls) >= 2


class DoublingLinear(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is F.linear else result


class CountingLinear(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [DoublingLinear, CountingLinear, partial(torch.device, "cpu")])
def test_a_function_mode_acts_once(mode, calls):
    def under_it(model):
        with (entered := mode()):
            return gradients(model), gradients(model), getattr(entered, "count", 0)

    torch.testing.assert_close(*both(lambda self, x: x + self.linear(self.norm(x)), under_it))
    assert len(calls) == 2


class ConfiguredNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.gain = SimpleNamespace(eps=1e-6), 1.0

    def forward(self, x):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.config.eps)
        return self.gain * (normed if torch.is_grad_enabled() else -normed)


@pytest.mark.parametrize("trace", [False, True])
def test_a_norm_follows_its_config_the_grad_mode_and_a_shallow_copy(trace, calls):
    def outputs(norm):
        found = [norm(rows())]
        norm.config.eps = 0.5
        found += [norm(rows()), torch.no_grad()(norm)(rows())]
        twin = copy.copy(norm)
        twin.gain = 3.0
        return [*found, twin(rows()), norm(rows())]

    norm = ConfiguredNorm()
    normkit.patch(norm, trace=trace)
    torch.testing.assert_close(outputs(norm), outputs(ConfiguredNorm()))
    assert len(calls) == 5


def test_a_cached_function_draws_its_table_once(calls):
    table = lru_cache(lambda width: torch.randn(width))
    model = model_of(lambda self, x: self.norm(x) * table(8))
    normkit.patch(model)
    x = rows()
    assert torch.equal(model(x), model(x))
    assert (table.cache_info().misses, len(calls)) == (1, 2)


def test_state_that_a_block_keeps_changes_once_for_each_call(calls):
    def forward(self, x):
        self.last = self.norm(x)
        self.count += 1
        return self.norm(x.sin()) * self.count

    def forty_calls(model):
        (block := model.blocks[0]).count = 0
        return [model(rows()) for _ in range(40)], block.last, block.count

    torch.testing.assert_close(*both(forward, forty_calls))
    assert len(calls) == 80


def test_reentrant_checkpoints_after_a_call_without_gradients_and_with_many_shapes(modulations):
    def forward(self, x):
        return x + self.linear(self.norm(x) * (1 + x.mean(1, keepdim=True)))

    def steps(model):
        torch.no_grad()(model)(rows())
        for tokens in range(2, 14):
            backpropagate(checkpoint(model, rows(tokens=tokens), use_reentrant=True))
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(*both(forward, steps), rtol=1e-4, atol=1e-4)
    assert len(modulations) == 1 + 2 * 12


def test_prompt_embeddings_made_under_inference_mode():
    family = FAMILIES["qwen"]
    model, inputs = family.model(), family.inputs()
    with torch.inference_mode():
        inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"].clone()
    stock, report = step(model, inputs), normkit.patch(model)
    assert_same_in_float32(step(model, inputs), stock)
    assert "txt_norm" in report.fused


def test_a_checkpoint_inside_a_block_round_a_batch_norm(calls):
    def forward(self, x):
        return checkpoint(lambda x: self.extra(self.norm(x).flatten(0, 1)).sin(), x, use_reentrant=False)

    def with_statistics(model):
        return gradients(model), dict(model.named_buffers())

    torch.testing.assert_close(*both(forward, with_statistics, extra=partial(nn.BatchNorm1d, 8)))
    assert calls


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize(
    "extra", [lambda: nn.RMSNorm(8, eps=np.float64(1e-6)), lambda: torch.jit.script(nn.RMSNorm(8))]
)
def test_an_epsilon_of_numpys_and_a_scripted_module(extra, trace, calls):
    warnings.filterwarnings("ignore", "normkit leaves")
    results = both(lambda self, x: self.norm(self.extra(x)), gradients, extra=extra, trace=trace)
    torch.testing.assert_close(*results)
    assert calls


def adds_in_place(self, x):
    x = 2 * x
    x += self.linear(self.norm(x))
    return x


@pytest.mark.parametrize("way", ["whole", "norms only", "hooked", "checkpointed"])
def test_a_block_may_change_its_norms_input_in_place(way, calls):
    def run(model):
        if way == "hooked":
            model.blocks[0].linear.register_forward_hook(lambda *_: None)
        model.checkpoints = way == "checkpointed"
        return gradients(model.bfloat16(), torch.bfloat16)

    stock, patched = both(adds_in_place, run, trace=way not in ("norms only", "checkpointed"))
    torch.testing.assert_close(patched, stock, rtol=0.03, atol=0.1)
    assert calls


def test_a_change_in_place_outside_the_block_is_an_error_that_names_the_site_and_the_cure():
    def run(**options):
        model = model_of(lambda self, x: self.linear(self.norm(x))).bfloat16()
        normkit.patch(model, **options)
        x = 2 * rows(torch.bfloat16)
        x += model(x)
        x.sum().backward()

    with pytest.raises(RuntimeError, match=r"input of blocks.0.norm was changed.*skip=\['blocks.0.norm'\]"):
        run()
    run(skip=["blocks.0.norm"])


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_trace_that_is_cut_or_fails_keeps_no_tensor_alive(in_a_loop):
    warnings.filterwarnings("ignore", "normkit leaves")

    def forward(self, x):
        for _ in range(in_a_loop):
            x = x * x.sum().item()
        return self.norm(x) * x.sum().item()

    def training_step(model):
        logits = model(rows()).sin()
        logits.sum().backward()
        return weakref.ref(logits)

    model = model_of(forward)
    normkit.patch(model)
    gc.disable()
    try:
        assert training_step(model)() is None
    finally:
        gc.enable()


def test_a_compiled_child_keeps_its_own_backend():
    graphs, model = [], model_of(lambda self, x: self.linear(self.norm(x)))
    model.blocks[0].extra = RMSNorm()
    model.blocks[0].linear = nn.Sequential(RMSNorm())
    model.blocks[0].linear[0].compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    normkit.patch(model)
    model(rows())
    assert len(graphs) == 1


def test_mixtrals_experts_are_picked_by_stock_python(calls):
    family = LanguageModel("mixtral", {**QWEN3.config, "num_local_experts": 4}, QWEN3.make_inputs, 0)
    model = family.model()
    stock, report = step(model, family.inputs()), normkit.patch(model)
    assert_same_in_float32(step(model, family.inputs()), stock)
    model(**family.inputs(), output_router_logits=True)
    calls.clear()
    predict(model, family.inputs())
    assert (sum("cos" in call for call in calls), report.skipped) == (4, {})


@pytest.mark.parametrize("table", [lambda leaf: leaf, torch.sin], ids=["parameter", "computed outside"])
def test_a_rotary_table_that_is_trained_gets_its_gradient_and_the_same_bits_without_one(table):
    def forward(self, x, cos):
        x = self.norm(x)
        return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * cos.flip(0)

    def results(model):
        leaf = rows()[0].detach().requires_grad_()
        backpropagate(output := model(rows(), table(leaf)))
        with torch.no_grad():
            assert torch.equal(model(rows(), table(leaf)), output)
        return output, leaf.grad, model.blocks[0].norm.weight.grad

    stock, patched = model_of(forward), model_of(forward)
    report = normkit.patch(patched)
    torch.testing.assert_close(results(patched), results(stock))
    assert "rotary(norm(x))" not in report.kinds
    assert "its tables need a gradient" in str(report)


def test_the_shared_graphs_keep_no_model_and_no_input_alive():
    model, x = model_of(lambda self, x: Cube.apply(self.linear(self.norm(x))) + x), rows()
    report = normkit.patch(model)
    model(x).sum().backward()
    alive = [weakref.ref(kept) for kept in (model.blocks[0], model.blocks[0].linear.weight, x)]
    del model, x
    gc.collect()
    assert report.fused
    assert [reference() for reference in alive] == [None] * 3
