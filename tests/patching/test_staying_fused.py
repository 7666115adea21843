"""What is fused depends on the call and not on what came before, and the report is the truth about it."""

import dataclasses
import logging
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from comparison import assert_same_in_float32, layout, step
from small_models import Block, Model, gradients, inputs, model_of
from tiny_models import FAMILIES, QWEN3, enable_checkpointing, with_dense_tokens
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

import normkit
from normkit.patching.graph import fusion

pytestmark = pytest.mark.filterwarnings("error:normkit")

DEEP_QWEN3 = dataclasses.replace(QWEN3, config={**QWEN3.config, "num_hidden_layers": 12, "use_cache": True})


def counted(calls):
    """Rotations with their norms, and residuals with theirs."""
    counts = (
        sum("cos" in call and call["norm"] != "none" for call in calls),
        sum(call.get("y") is not None for call in calls),
    )
    calls.clear()
    return counts


def graphs_made():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_transformers_own_checkpointing_fuses_the_forward_and_the_recomputation(calls):
    model = QWEN3.model()
    stock, report = step(model, QWEN3.inputs()), normkit.patch(model)
    enable_checkpointing(model)
    assert_same_in_float32(step(model.train(), QWEN3.inputs()), stock)
    assert (counted(calls), report.skipped) == ((8, 4), {})


@pytest.mark.long
def test_twelve_layers_with_a_cache_share_their_graphs_before_and_after_generation(calls):
    model, given = DEEP_QWEN3.model(), DEEP_QWEN3.inputs()
    stock, report, before = step(model, given), normkit.patch(model), graphs_made()
    assert_same_in_float32(step(model, given), stock)
    assert counted(calls) == (24, 12)
    assert graphs_made() - before <= 8
    model.eval().generate(**given, max_new_tokens=3, min_new_tokens=3)
    assert counted(calls) == (3 * 24, 3 * 12)
    assert_same_in_float32(step(model.train(), given), stock)
    assert (counted(calls), report.skipped, report.evaluation.skipped) == ((24, 12), {}, {})


def test_hidden_states_on_request_and_then_a_step(calls):
    model, given = QWEN3.model(), QWEN3.inputs()
    expected = model(**given, output_hidden_states=True, output_attentions=False).hidden_states
    normkit.patch(model)
    torch.testing.assert_close(model(**given, output_hidden_states=True).hidden_states, expected)
    calls.clear()
    step(model, given)
    assert counted(calls) == (4, 2)


@pytest.mark.long
def test_lora_with_passes_without_its_adapter_and_changing_lengths(calls):
    model = peft.get_peft_model(QWEN3.model(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    normkit.patch(model)
    for tokens in range(3, 15):
        given = torch.randint(32, (2, tokens))
        with torch.no_grad(), model.disable_adapter():
            model(given)
        model(given, labels=given).loss.backward()
        assert counted(calls) == (8, 4)


@pytest.mark.long
def test_wan_with_size_buckets(calls):
    model, given = with_dense_tokens(FAMILIES["wan"].model()), FAMILIES["wan"].inputs()
    normkit.patch(model)
    before = graphs_made()
    for sizes in [(2, 4, 4), (1, 4, 6), (3, 6, 4), (2, 8, 2), (4, 2, 6), (1, 8, 8)] * 2:
        step(model, given | {"hidden_states": torch.randn(2, 4, *sizes)})
        assert counted(calls) == (2, 3)
    assert graphs_made() - before <= 5


@pytest.mark.slow
def test_t5_with_changing_lengths_on_both_sides(calls):
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=3, num_heads=2)
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)
    report = normkit.patch(model)
    for number in range(12):
        source, target = (torch.randint(32, (2 + number % 3, 3 + (number * n) % 7)) for n in (2, 3))
        calls.clear()
        model(source, labels=target).loss.backward()
        assert len(calls) == 17
    assert list(report.skipped) == ["/loss"]  # T5 writes it in its own forward.


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_where_hooks_part_a_norm_from_its_rotary_each_is_fused_alone(kind, calls):
    model, given = QWEN3.model(), QWEN3.inputs()
    stock, report = step(model, given), normkit.patch(model)
    parts = [part for layer in model.model.layers for part in layer.modules() if part is not layer]
    handles = [
        getattr(part, f"register_{kind}_hook")(lambda *_: None)
        for part in parts
        if "Attention" not in str(type(part))
    ]
    assert_same_in_float32(step(model, given), stock)
    assert report.kinds == {"norm(x)": 9, "rotary(x)": 4}
    assert list(report.skipped) == [f"model.layers.{number}.mlp/gate" for number in (0, 1)]
    before = graphs_made()
    calls.clear()
    step(model, given)
    assert (len(calls), graphs_made()) == (13, before)
    for handle in handles:
        handle.remove()
    calls.clear()
    step(model, given)
    assert counted(calls) == (4, 2)


def test_unpatch_of_a_part_leaves_it_out_of_the_block_around_it(calls):
    model, given = QWEN3.model(), QWEN3.inputs()
    attention = model.model.layers[1].self_attn
    stock, before, report = step(model, given), layout(attention), normkit.patch(model)
    step(model, given)
    normkit.unpatch(attention)
    calls.clear()
    assert_same_in_float32(step(model, given), stock)
    assert (counted(calls), layout(attention)) == ((2, 2), before)
    assert [name for name in report.fused if "self_attn" in name] == [
        f"model.layers.0.self_attn.{name}_norm" for name in "qk"
    ]


GATE = "x * silu(gate)"
SKIPS = {
    "rotary": {"norm(x)": 7, "norm(x + y)": 2, GATE: 2},
    "norm": {"rotary(x)": 4, GATE: 2},
    "residual": {"rotary(norm(x))": 4, "norm(x)": 5, GATE: 2},
    "model.layers.1": {"rotary(norm(x))": 2, "norm(x)": 2, "norm(x + y)": 1, GATE: 1},
    "model.layers.0.self_attn/rotary#2,*.mlp/gate,model.norm/norm": {
        "rotary(norm(x))": 2,
        "norm(x)": 4,
        "norm(x + y)": 2,
    },
    "*.k_norm,model.norm,residual,gate": {"rotary(x)": 4, "norm(x)": 6},
}


@pytest.mark.parametrize("skip", SKIPS)
@pytest.mark.parametrize("way", ["argument", "setting"])
@pytest.mark.long
def test_skipping_kinds_and_modules(skip, way, monkeypatch, calls):
    model = QWEN3.model()
    stock = step(model, QWEN3.inputs())
    monkeypatch.setenv("NORMKIT_DISABLE", skip if way == "setting" else "")
    report = normkit.patch(model, skip=skip.split(",") if way == "argument" else (), strict=True)
    assert_same_in_float32(step(model, QWEN3.inputs()), stock)
    assert (report.kinds, report.skipped) == (SKIPS[skip], {})
    assert len(calls) == len(report.fused) - report.kinds[GATE]


def test_disabling_everything_gives_the_stock_bits(monkeypatch, calls):
    model = Model()
    expected = gradients(model)
    normkit.patch(model)
    monkeypatch.setenv("NORMKIT_DISABLE", "1")
    for run in (model, torch.compile(model, backend="eager")):
        torch.testing.assert_close(gradients(run), expected, rtol=0, atol=0)
    assert not calls


@pytest.mark.parametrize("setting", ["true", "gate,rotory"])
def test_a_setting_that_names_nothing_is_a_warning(setting, monkeypatch):
    monkeypatch.setenv("NORMKIT_DISABLE", setting)
    with pytest.warns(
        RuntimeWarning, match=f"NORMKIT_DISABLE has '{setting.split(',')[-1]}', which names no"
    ):
        normkit.patch(Model())


def test_a_skip_that_names_nothing_is_refused():
    with pytest.raises(ValueError, match="skip has 'rotry', which names no module and is none of norm, "):
        normkit.patch(Model(), skip=["rotry"])
    with pytest.raises(TypeError, match="skip must hold strings, got Block"):
        normkit.patch(Model(), skip=[Block()])


def test_the_logger_shows_each_match_and_the_graphs(caplog):
    model = Model()
    normkit.patch(model)
    with caplog.at_level(logging.DEBUG, "normkit"):
        gradients(model)
    assert "blocks.1.second: norm(x + gate * y)" in caplog.messages
    (graphs,) = [message for message in caplog.messages if "before the pass" in message]
    before, after = graphs.split("and after it")
    assert ("rms_norm" in before, "rms_norm" in after, "normkit.row_norm" in after) == (True, False, True)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fault_in_the_pass_is_reported_as_ours_and_the_model_runs(compiled, monkeypatch):
    def broken(node):
        raise KeyError("no such key")

    monkeypatch.setattr(fusion, "SWEEPS", [*fusion.SWEEPS, ("norm", [broken])])
    model = model_of(lambda self, x, scale: self.norm(x) * scale)
    expected, report = gradients(model), normkit.patch(model)
    with pytest.warns(RuntimeWarning, match="normkit's graph pass has failed with KeyError"):
        results = gradients(torch.compile(model, backend="eager") if compiled else model)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert compiled or "report this fault" in report.advice


def test_an_evaluation_that_is_fused_does_not_hide_a_training_step_that_is_not():
    def forward(self, x, scale):
        return self.norm(x.double() if torch.is_grad_enabled() else x) * scale

    model = model_of(forward)
    model.blocks[0].norm = nn.RMSNorm(8, elementwise_affine=False)
    report = normkit.patch(model)
    torch.no_grad()(model)(*inputs())
    assert str(report).startswith("normkit: 1 sites fused, 0 skipped, in calls without gradients")
    gradients(model)
    torch.no_grad()(model)(*inputs())
    assert (report.fused, list(report.skipped)) == ({}, ["blocks.0.norm"])
    assert report.evaluation.fused == {"blocks.0.norm": "norm(x) * scale"}


def test_a_fallback_stays_listed_with_advice():
    model = model_of(lambda self, x, scale: self.extra(x) * (1 + scale), lambda: nn.LayerNorm(8))
    report = normkit.patch(model)
    with model.blocks[0].extra.register_forward_hook(lambda *_: None):
        gradients(model)
    gradients(model)
    assert report.skipped == {
        "blocks.0/modulation": "a hook, a wrapper or another cut parts it from its norm"
    }
    assert report.advice.startswith("put hooks")


@pytest.mark.parametrize(
    ("hooked", "skip", "left"),
    [
        ("up_proj", (), {"extra/gate"}),
        ("act_fn", (), {"extra/gate"}),
        ("gate_proj", (), set()),
        ("down_proj.base_layer", (), set()),
        ("down_proj.lora_B.default", (), {"extra.down_proj/lora"}),
        ("down_proj.lora_B.default", ("lora",), set()),
        ("up_proj", ("gate",), set()),
    ],
)
def test_a_gate_or_a_lora_layer_that_a_hook_parts_is_named(hooked, skip, left):
    config = transformers.Qwen3Config(hidden_size=8, intermediate_size=16)
    model = model_of(lambda self, x, scale: self.extra(self.norm(x)), lambda: Qwen3MLP(config))
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["down_proj"]), model)
    model.blocks[0].extra.get_submodule(hooked).register_forward_hook(lambda *_: None)
    report = normkit.patch(model, skip=skip)
    gradients(model)
    assert set(report.skipped) == {f"blocks.0.{site}" for site in left}
    assert all("cut lies within it" in reason for reason in report.skipped.values())


def test_a_product_after_a_cut_is_no_gate_where_there_is_no_activation():
    model = model_of(lambda self, x, scale: self.norm(self.linear(x) * x))
    model.blocks[0].linear.register_forward_hook(lambda *_: None)
    report = normkit.patch(model)
    gradients(model)
    assert report.has_seen_a_step
    assert not report.skipped


def deepseeks_rotary(x):
    x = x.view(2, 5, 4, 2).transpose(-1, -2).reshape(2, 5, 8)
    return x * x.detach().cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * x.detach().sin()


def scaled_in_place(x, scale):
    return F.layer_norm(x, [8]).mul_(scale)


@pytest.mark.parametrize(
    ("forward", "site"),
    [
        (lambda self, x, s: torch.addcmul(s, F.layer_norm(x, [8]), 1 + s), "blocks.0/norm"),
        (lambda self, x, s: torch.addcmul(s, F.layer_norm(x, [8]), s, value=2), "blocks.0/modulation"),
        (lambda self, x, s: scaled_in_place(x, s), "blocks.0/modulation"),
        (lambda self, x, s: deepseeks_rotary(x), "blocks.0/rotary"),
        (lambda self, x, s: torch.cat([-x[..., 4:], x[..., :4]], -1) @ x.mT, "blocks.0/rotary"),
        (lambda self, x, s: x[..., :4] * s[..., :4] - x[..., 4:] * s[..., 4:], "blocks.0/rotary"),
    ],
)
def test_a_site_is_fused_or_named(forward, site):
    model = model_of(forward)
    expected, report = gradients(model), normkit.patch(model)
    torch.testing.assert_close(gradients(model), expected)
    assert [*report.fused, *report.skipped] == [site]


def deepseek_v3():
    sizes = {
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    }
    config = {**QWEN3.config, **sizes, "num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8}
    family = dataclasses.replace(QWEN3, class_name="deepseek_v3", config=config)
    return family.model(), family.inputs(), 2


def ltx2_attention():
    ltx2 = pytest.importorskip("diffusers.models.transformers.transformer_ltx2")
    attention = ltx2.LTX2Attention(16, heads=2, kv_heads=2, dim_head=8, rope_type="split")
    return (
        attention,
        {"hidden_states": torch.randn(2, 5, 16), "query_rotary_emb": tuple(torch.randn(2, 2, 2, 5, 4))},
        2,
    )


@pytest.mark.parametrize("build", [deepseek_v3, ltx2_attention])
def test_the_rotaries_of_real_models_are_fused_or_named(build):
    model, given, rotaries = build()
    expected, report = model(**given)[0], normkit.patch(model)
    torch.testing.assert_close(model(**given)[0], expected)
    sites = [*report.fused.values(), *report.skipped]
    assert sum("rotary" in site for site in sites) == rotaries, report


def test_the_residuals_of_whispers_encoder_are_named():
    sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    config = transformers.WhisperConfig(**sizes, num_mel_bins=4, max_source_positions=5)
    encoder, audio = (
        transformers.models.whisper.modeling_whisper.WhisperEncoder(config),
        torch.randn(2, 4, 10),
    )
    expected, report = encoder(audio)[0], normkit.patch(encoder)
    torch.testing.assert_close(encoder(audio)[0], expected)
    assert "transposed in memory" in report.skipped["layers.0/residual"]


def test_selective_checkpointing_whose_dispatch_modes_cost_no_more_graphs_after_the_first_step():
    model, counts = Model(), []
    expected, report = gradients(model), normkit.patch(model)
    keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=keep_products)
    for _ in range(3):
        torch.testing.assert_close(gradients(model), expected)
        counts.append(graphs_made())
    assert (counts[0], len(report.fused), report.skipped) == (counts[2], 6, {})
