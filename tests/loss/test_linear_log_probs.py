"""linear_log_probs, and the recipe for TRL."""

import io
import sys
from functools import partial
from pathlib import Path
from runpy import run_path

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normkit
from loss_formula import assert_matches, head_inputs, linear_formula, over_head, score_grads
from normkit.functional.chunked_head import CHUNK_TOKENS
from normkit.tools.benchmark.memory import peak_bytes
from support import forward_backward, same_bits

RL = {"temperature": 0.7, "with_entropy": True}


def scored(head, targets, grads, function=normkit.linear_log_probs):
    return forward_backward(over_head(function, targets, **RL), head, grads)


@pytest.mark.parametrize(
    ("tokens", "classes"), [((2, CHUNK_TOKENS + 3), 50), ((3,), 20_001), ((), 7), ((2, 0), 7)], ids=str
)
@pytest.mark.parametrize("with_bias_and_entropy", [False, True])
def test_results_and_gradients(backend, tokens, classes, with_bias_and_entropy):
    head, targets = head_inputs(tokens, 8, classes)
    head, options = (head, RL) if with_bias_and_entropy else (head[:2], {})
    grads = score_grads(targets, with_bias_and_entropy)
    results = forward_backward(over_head(normkit.linear_log_probs, targets, **options), head, grads)
    assert_matches(results, over_head(linear_formula, targets, **options), head, grads)


def test_the_weights_gradient_is_added_up_in_float32():
    """In bfloat16, each later chunk would be too small to change the first one's sum."""
    hidden = torch.full((21 * CHUNK_TOKENS, 1), 2.0**-10, dtype=torch.bfloat16)
    hidden[:CHUNK_TOKENS] = 1
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    normkit.linear_log_probs(hidden, weight, torch.zeros(len(hidden), dtype=torch.long)).sum().backward()
    assert weight.grad[0] == (hidden.float().sum() / 2).bfloat16() > CHUNK_TOKENS / 2


@pytest.mark.parametrize(("trained", "products"), [((0, 1), 4), ((0,), 3), ((1,), 3), ((2,), 2)])
def test_no_product_is_made_for_a_frozen_operand(trained, products):
    head, targets = head_inputs((2 * CHUNK_TOKENS,), 8, 50)
    for index in trained:
        head[index].requires_grad_()
    with FlopCounterMode(display=False) as counter:
        over_head(normkit.linear_log_probs, targets)(*head).sum().backward()
    assert counter.get_total_flops() == products * 2 * len(targets) * 8 * 50


@pytest.mark.parametrize("compiled", [False, True])
def test_the_logits_never_exist_whole(compiled):
    head, targets = head_inputs((16 * CHUNK_TOKENS,), 4, 1000)
    function = over_head(normkit.linear_log_probs, targets)
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    step = partial(forward_backward, function, head, torch.ones(len(targets)))
    step()
    assert peak_bytes(step, "cpu") < 3 * CHUNK_TOKENS * 1000 * 4


def test_it_follows_autocast_wherever_the_backward_runs():
    def unfused(hidden, weight, targets, bias, **options):
        return normkit.token_log_probs(torch.nn.functional.linear(hidden, weight, bias), targets, **options)

    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    head, targets = head_inputs((CHUNK_TOKENS,), 16, 100)
    grads = score_grads(targets, True)
    ours, theirs = (scored(head, targets, grads, autocast()(f)) for f in (normkit.linear_log_probs, unfused))
    torch.testing.assert_close(ours[:4], theirs[:4])
    torch.testing.assert_close(ours[4], theirs[4], rtol=2**-8, atol=0)
    with autocast():
        assert same_bits(scored(head, targets, grads), ours)
        inside = scored(head, targets, grads, torch.autocast("cpu", enabled=False)(normkit.linear_log_probs))
    assert same_bits(inside, scored(head, targets, grads))


def test_a_tokens_bits_follow_from_its_own_hidden_state(dtype):
    (hidden, *head), targets = head_inputs((CHUNK_TOKENS + 40,), 300, 200, dtype)
    whole = scored((hidden, *head), targets, score_grads(targets, True))[:2]
    for part in (slice(0, 1), slice(7, 12), slice(CHUNK_TOKENS - 9, None)):
        with torch.no_grad():
            alone = over_head(normkit.linear_log_probs, targets[part], **RL)(hidden[part], *head)
        assert same_bits(alone, [result[part] for result in whole])


def test_second_derivatives_and_forward_mode():
    head, targets = head_inputs((4,), 3, 5, torch.float64)
    function = over_head(normkit.linear_log_probs, targets, **RL)
    leaves = [tensor.requires_grad_() for tensor in head]
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves)
    first = [
        torch.autograd.grad(sum(function(*leaves)).sum(), leaves, create_graph=on) for on in (False, True)
    ]
    torch.testing.assert_close(*first)


class Head(torch.nn.Linear):
    def forward(self, hidden, targets):
        return normkit.linear_log_probs(hidden, self.weight, targets, self.bias, **RL)


def test_it_trains_compiled_exported_and_checkpointed():
    module = Head(8, 50)
    (hidden, *_), targets = head_inputs((9,), 8, 50)
    tokens, stored = {0: torch.export.Dim("tokens")}, io.BytesIO()
    torch.export.save(torch.export.export(module, (hidden, targets), dynamic_shapes=(tokens, tokens)), stored)
    forms = (
        torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True),
        torch.export.load(stored).module(),
        partial(checkpoint, module, use_reentrant=False),
    )
    for index, count in enumerate((9, 2 * CHUNK_TOKENS + 1)):
        (hidden, *_), targets = head_inputs((count,), 8, 50)
        grads = score_grads(targets, True)
        expected = forward_backward(partial(module, targets=targets), [hidden], grads)
        for form in forms:
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                assert same_bits(forward_backward(lambda x: form(x, targets), [hidden], grads), expected)  # noqa: B023


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(4, 5)}, ValueError, r"weight must be \[V, 4\] to match hidden, got \[4, 5\]"),
        ({"weight": None}, TypeError, "weight must be a Tensor"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must be \[5\] to match weight"),
        ({"targets": torch.ones(3).long()}, ValueError, r"targets must be \[2\] to match hidden"),
        ({"targets": torch.tensor([0, 5])}, ValueError, "targets must be from 0 to 4"),
        ({"temperature": -1.0}, ValueError, "temperature must be finite and positive"),
    ],
)
def test_bad_input(change, error, message):
    good = {"hidden": torch.ones(2, 4), "weight": torch.ones(5, 4), "targets": torch.ones(2).long()}
    with pytest.raises(error, match=message):
        normkit.linear_log_probs(**good | change)


def test_trls_grpo_takes_the_same_steps_with_the_recipe(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)  # accelerate would import it, and that needs CANN.
    import datasets
    import tokenizers
    import transformers
    import trl

    words = ["<pad>", "<eos>", *"abcdefghijklmn"]
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "a")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>"
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    # Granite scales its logits.
    config = transformers.GraniteConfig(vocab_size=len(words), logits_scaling=0.25, eos_token_id=1, **sizes)
    transformers.GraniteForCausalLM(config).save_pretrained(tmp_path)
    settings = {
        "max_steps": 2,
        "num_generations": 4,
        "max_completion_length": 6,
        "temperature": 0.7,
        "beta": 0.1,
    }
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}

    def train():
        trainer = trl.GRPOTrainer(
            str(tmp_path),
            lambda completions, **_: [float(text.count("a")) for text in completions],
            trl.GRPOConfig(
                str(tmp_path), optim="sgd", learning_rate=0.5, logging_steps=1, **settings, **quiet
            ),
            datasets.Dataset.from_dict({"prompt": ["a b", "c d e", "f", "g h"]}),
            processing_class=tokenizer,
        )
        with normkit.simulate() as run:
            trainer.train()
        logged = [
            [step[name] for name in ("loss", "entropy", "grad_norm")]
            for step in trainer.state.log_history[:2]
        ]
        return {launch.op for launch in run.launches}, torch.tensor(logged), trainer.model.state_dict()

    _, *stock = train()
    monkeypatch.setattr("trl.trainer.utils._ChunkedLogProbFunction", trl.kernels.ChunkedLogProbFunction)
    run_path(str(Path(__file__).parents[2] / "examples/trl_grpo.py"))["use_normkit"]()
    launched, *ours = train()
    assert launched == {"NkTokenLogProbs", "NkTokenLogProbsGrad"}
    assert (stock[0][:, 2] > 0.01).all()
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)
