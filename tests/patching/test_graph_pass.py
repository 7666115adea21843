"""The graph pass on small functions: what it fuses, and what it must leave alone."""

import pytest
import torch
import torch.nn.functional as F
from comparison import backpropagate
from torch.utils.checkpoint import checkpoint

import normkit

WIDTH = 8


def norm(x):
    return F.layer_norm(x, (WIDTH,))


def rms(x, axis=-1):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.1)


def modulate(x, scale, shift, weight=None):
    return norm(x) * (1 + scale) + shift


def twice(x, scale, shift, weight):
    normed = norm(x)
    return (normed * (1 + scale) + shift).sin() + (normed * shift + scale)


def sliced(x, scale, shift, weight):
    normed = norm(x)
    return torch.cat([normed[:, :2] * (1 + scale) + shift, normed[:, 2:] * (1 + shift) + scale], 1)


def x_changed_before_the_product(x, scale, shift, weight):
    x = x.detach().clone()
    normed = norm(x)
    x.view(-1)[::2] = 0
    return normed * scale + shift


def x_changed_by_an_activation(x, scale, shift, weight):
    x = x.detach().clone()
    normed = norm(x)
    F.relu(x, True)
    return normed * scale + shift


def source_changed_after_the_cast(x, scale, shift, weight):
    source = x.bfloat16()
    wide = source.float()
    source.mul_(source.detach().sign())
    return modulate(wide, scale, shift)


def scale_changed_after_adding_one(x, scale, shift, weight):
    scale = scale.clone()
    multiplier = 1 + scale
    scale += 5
    return norm(x) * multiplier + shift


def normed_changed(x, scale, shift, weight):
    normed = norm(x)
    normed[:, 0].zero_()
    return normed * scale + shift


def normed_without_grad(x, scale, shift, weight):
    with torch.no_grad():
        normed = norm(x)
    return normed * scale + shift


def one_added_without_grad(x, scale, shift, weight):
    with torch.no_grad():
        multiplier = 1 + scale
    return norm(x) * multiplier + shift


def normed_read_elsewhere(x, scale, shift, weight):
    normed = norm(x)
    return normed * scale + shift + normed.sin()


def product_read_elsewhere(x, scale, shift, weight):
    product = norm(x) * scale
    return (product + shift) * product


# Each with the fused calls that it should make: the kind of norm, the offset, and the optional operands.
FULL = "layer 1 shift"
FUNCTIONS = {
    "plain": (modulate, [FULL]),
    "reversed": (lambda x, s, b, w: b + (s + 1.0) * norm(x), [FULL]),
    "methods": (lambda x, s, b, w: torch.add(norm(x).mul(s.add(2)), b), ["layer 2 shift"]),
    "no offset": (lambda x, s, b, w: norm(x) * s, ["layer 0"]),
    "viewed after adding 1": (lambda x, s, b, w: norm(x) * (1 + s[:, 0])[:, None] + b, [FULL]),
    "affine": (lambda x, s, b, w: F.layer_norm(x, [WIDTH], w, bias=-w, eps=0.1) * s, ["layer 0 weight bias"]),
    "affine by hand": (lambda x, s, b, w: (w * norm(x) + w.cos()) * s, ["layer 0 weight bias"]),
    "normkit's norm": (lambda x, s, b, w: normkit.layer_norm(x, WIDTH, w) * s, ["layer 0 weight"]),
    "rms_norm": (lambda x, s, b, w: F.rms_norm(x, (WIDTH,), w) * (1 + s) + b, ["rms 1 shift weight"]),
    "rms by hand": (lambda x, s, b, w: rms(x.float()).type_as(x) * w * (1 + s), ["rms 1 weight"]),
    "per token": (lambda x, s, b, w: modulate(x, x.sin(), x * b), [FULL]),
    "shared by the batch": (lambda x, s, b, w: modulate(x, s[0], b[0, 0]), [FULL]),
    "one norm used twice": (twice, [FULL, "layer 0 shift"]),
    "sliced": (sliced, [FULL, FULL]),
    "nested": (lambda x, s, b, w: modulate(modulate(x, s, b), b, s), [FULL, FULL]),
    "nested, with casts": (
        lambda x, s, b, w: modulate(modulate(x, s, b).type_as(x).float(), b, s),
        [FULL, FULL],
    ),
    "sum of two": (lambda x, s, b, w: norm(x) * x + rms(x) * x.cos(), ["rms 0", "layer 0 shift"]),
    "checkpointed": (lambda *args: checkpoint(modulate, *args, use_reentrant=False), [FULL, FULL]),
    "residual, not a shift": (lambda x, s, b, w: x + s * rms(x), ["rms 0"]),
    "alpha": (lambda x, s, b, w: torch.add(norm(x) * s, b, alpha=2), ["layer 0"]),
    "product read elsewhere": (product_read_elsewhere, ["layer 0"]),
    "source changed after the cast": (source_changed_after_the_cast, [FULL]),
    "scale changed after adding 1": (scale_changed_after_adding_one, ["layer 0 shift"]),
    "1 added without grad": (one_added_without_grad, ["layer 0 shift"]),
    "only a weight": (lambda x, s, b, w: rms(x) * w, []),
    "bias before weight": (lambda x, s, b, w: (norm(x) + w) * w * s, []),
    "two axes": (lambda x, s, b, w: F.layer_norm(x, x.shape[1:]) * s, []),
    "rms over tokens": (lambda x, s, b, w: rms(x, 1) * s, []),
    "rms of another": (lambda x, s, b, w: x * torch.rsqrt(b.pow(2).mean(-1, True) + 0.1) * s, []),
    "fourth powers": (lambda x, s, b, w: x * torch.rsqrt(x.pow(4).mean(-1, True) + 0.1) * s, []),
    "columns": (lambda x, s, b, w: norm(x)[:, :, :4] * s[..., :4], []),
    "[S, H] is not [B, H]": (lambda x, s, b, w: norm(x[:, :2]) * s[:, 0], []),
    "a scale for each row": (lambda x, s, b, w: norm(x) * s[..., :1], []),
    "float64": (lambda x, s, b, w: norm(x) * s.double(), []),
    "x changed": (x_changed_before_the_product, []),
    "x changed by an activation": (x_changed_by_an_activation, []),
    "norm changed": (normed_changed, []),
    "norm without grad": (normed_without_grad, []),
    "norm read elsewhere": (normed_read_elsewhere, []),
}


def operands(tokens=5):
    torch.manual_seed(tokens)
    shapes = (2, tokens, WIDTH), (2, 1, WIDTH), (2, 1, WIDTH), (WIDTH,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def results(function, tokens=5):
    inputs = operands(tokens)
    output = function(*inputs)
    backpropagate(output)
    return [output, *(tensor.grad for tensor in inputs)]


def summary(call):
    present = [name for name in ("shift", "weight", "bias") if call[name] is not None]
    return " ".join([call["norm"], f"{call['scale_offset']:g}", *present])


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_is_fused(name, fused_calls):
    function, expected_calls = FUNCTIONS[name]
    compiled = torch.compile(function, backend=normkit.compile_backend("eager"), fullgraph=True)
    torch.testing.assert_close(results(compiled), results(function))
    assert [summary(call) for call in fused_calls] == expected_calls


@pytest.mark.parametrize("name", ["nested, with casts", "rms by hand", "sliced", "per token"])
def test_one_graph_serves_every_length(name, fused_calls):
    function, expected_calls = FUNCTIONS[name]
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(function, backend=normkit.compile_backend(backend), fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        torch.testing.assert_close(results(compiled, tokens), results(function, tokens))
    assert [summary(call) for call in fused_calls] == 2 * expected_calls
    assert len(graphs) == 1
    assert not {"layer_norm", "rsqrt"} & {
        getattr(node.target, "__name__", "") for node in graphs[0].graph.nodes
    }


def test_the_one_is_added_in_float32_and_the_casts_are_gone(fused_calls):
    def function(x, scale):
        return (norm(x.float()) * (1 + scale)).type_as(x), norm(x.float()) * (1 + scale)

    x, scale = torch.randn(1, 4, WIDTH).bfloat16(), torch.full((1, 1, WIDTH), 0.003).bfloat16()
    narrow, wide = torch.compile(function, backend=normkit.compile_backend("eager"))(x, scale)
    assert [call["x"].dtype for call in fused_calls] == [torch.bfloat16] * 2
    torch.testing.assert_close(wide, norm(x.float()) * (1 + scale.float()))
    assert torch.equal(narrow, wide.bfloat16())


def test_inductor_takes_its_mode_and_options(fused_calls):
    seen = []
    options = {"post_grad_custom_post_pass": lambda graph: seen.append(graph)}
    with torch.no_grad():
        for settings in ({"options": options}, {"mode": "max-autotune-no-cudagraphs"}):
            compiled = torch.compile(modulate, backend=normkit.compile_backend(), **settings)
            torch.testing.assert_close(compiled(*operands()), modulate(*operands()))
    assert len(seen) == 1
    assert len(fused_calls) == 2
