"""The graph pass on small functions: what it fuses, and what it must leave alone."""

import pytest
import torch
import torch.nn.functional as F
from comparison import backpropagate, fused
from torch.utils.checkpoint import checkpoint

import normkit

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

WIDTH = 8


def norm(x):
    return F.layer_norm(x, (WIDTH,))


def rms(x, axis=-1):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.1)


def modulate(x, scale, shift, weight=None):
    return norm(x) * (1 + scale) + shift


def standardise(x, unbiased):
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True, unbiased=unbiased) + 0.1)


def pre_norm(total, scale, shift):
    return torch.maximum(modulate(total, scale, shift), total)


def sum_read_before_its_norm(x, scale, shift, weight):
    total = x + scale * x.sin()
    return norm(total) * total.mean(1, keepdim=True)


def branch_changed_before_the_norm(x, scale, shift, weight):
    branch = 2 * x
    total = x + branch
    branch.zero_()
    return norm(total) * scale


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


# Each with the fused calls that it should make: the norm, a scale's offset, and the other operands.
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
    "checkpointed": (lambda *args: checkpoint(modulate, *args, use_reentrant=False), [FULL]),
    "sandwich": (lambda x, s, b, w: x + s.tanh() * (rms(x.sin()) * w), ["rms 0 shift weight"]),
    "sandwich without a gate": (lambda x, s, b, w: x + rms(x.sin()), ["rms shift"]),
    "gemma": (lambda x, s, b, w: rms(x) * (1 + w), ["rms 1"]),
    "gemma, modulated": (lambda x, s, b, w: rms(x) * (1 + w) * (2 + s), ["rms 2 weight"]),
    "quotient": (lambda x, s, b, w: x / (x.square().mean(2, keepdim=True) + 0.1).sqrt(), ["rms"]),
    "power": (lambda x, s, b, w: x * ((x * x).mean([-1], True) + 0.1) ** -0.5, ["rms"]),
    "layer norm by hand": (lambda x, s, b, w: rms(x - x.mean(-1, keepdim=True)) * w, ["layer weight"]),
    "layer norm with var": (lambda x, s, b, w: standardise(x, unbiased=False), ["layer"]),
    "rms of two axes": (
        lambda x, s, b, w: F.rms_norm(x.unflatten(-1, (2, 4)), (2, 4), w.view(2, 4)),
        ["rms weight"],
    ),
    "normkit's rms norm": (lambda x, s, b, w: normkit.rms_norm(x, WIDTH, w) * s, ["rms 0 weight"]),
    "gated residual": (lambda x, s, b, w: x + s * x.sin(), ["none y gate"]),
    "a gate for each row": (lambda x, s, b, w: x.sin() * s[..., :1] + x, ["none y gate"]),
    "layer scale": (lambda x, s, b, w: x + w * x.sin(), ["none y gate"]),
    "residual and norm": (lambda x, s, b, w: pre_norm(x + s * x.sin(), s, b), ["layer 1 y gate shift"]),
    "plain residual and norm": (lambda x, s, b, w: pre_norm(x + x.sin(), s, b), ["layer 1 y shift"]),
    "post-norm": (lambda x, s, b, w: norm(x.sin() + x), ["layer y"]),
    "sum read before its norm": (sum_read_before_its_norm, ["none y gate", "layer 0"]),
    "branch changed before the norm": (branch_changed_before_the_norm, ["layer 0"]),
    "plain residual alone": (lambda x, s, b, w: x + x.sin(), []),
    "layer norm alone": (lambda x, s, b, w: norm(x), []),
    "unbiased variance": (lambda x, s, b, w: standardise(x, unbiased=True), []),
    "eps outside the root": (lambda x, s, b, w: x / (x.pow(2).mean(-1, True).sqrt() + 0.1), []),
    "detached statistic": (lambda x, s, b, w: x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + 0.1), []),
    "alpha": (lambda x, s, b, w: torch.add(norm(x) * s, b, alpha=2), ["layer 0"]),
    "product read elsewhere": (product_read_elsewhere, ["layer 0"]),
    "source changed after the cast": (source_changed_after_the_cast, [FULL]),
    "scale changed after adding 1": (scale_changed_after_adding_one, ["layer 0 shift"]),
    "1 added without grad": (one_added_without_grad, ["layer 0 shift"]),
    "only a weight": (lambda x, s, b, w: rms(x) * w, ["rms weight"]),
    "bias before weight": (lambda x, s, b, w: (norm(x) + w) * w * s, ["layer 0 bias"]),
    "two axes": (lambda x, s, b, w: F.layer_norm(x, x.shape[1:]) * s, []),
    "rms over tokens": (lambda x, s, b, w: rms(x, 1) * s, []),
    "rms of another": (lambda x, s, b, w: x * torch.rsqrt(b.pow(2).mean(-1, True) + 0.1) * s, []),
    "fourth powers": (lambda x, s, b, w: x * torch.rsqrt(x.pow(4).mean(-1, True) + 0.1) * s, []),
    "columns": (lambda x, s, b, w: norm(x)[:, :, :4] * s[..., :4], []),
    "[S, H] is not [B, H]": (lambda x, s, b, w: norm(x[:, :2]) * s[:, 0], ["layer 0"]),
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
    offset = [] if call["scale"] is None else [f"{call['scale_offset']:g}"]
    present = [name for name in ("y", "gate", "shift", "weight", "bias") if call[name] is not None]
    return " ".join([call["norm"], *offset, *present])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_is_fused(name, calls):
    function, expected_calls = FUNCTIONS[name]
    expected = results(function)
    calls.clear()
    torch.testing.assert_close(results(fused(function)), expected)
    if name == "checkpointed":  # Whether the eager backend recomputes depends on the version of torch.
        del calls[1:]
    assert [summary(call) for call in calls] == expected_calls


@pytest.mark.parametrize("name", ["nested, with casts", "rms by hand", "sliced", "residual and norm"])
def test_one_graph_serves_every_length(name, calls):
    function, expected_calls = FUNCTIONS[name]
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(function, backend=normkit.compile_backend(backend), fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        torch.testing.assert_close(results(compiled, tokens), results(function, tokens))
    assert [summary(call) for call in calls] == 2 * expected_calls
    assert len(graphs) == 1
    assert not {"layer_norm", "rsqrt"} & {
        getattr(node.target, "__name__", "") for node in graphs[0].graph.nodes
    }


def test_the_one_is_added_in_float32_and_the_casts_are_gone(calls):
    def function(x, scale):
        return (norm(x.float()) * (1 + scale)).type_as(x), norm(x.float()) * (1 + scale)

    x, scale = torch.randn(1, 4, WIDTH).bfloat16(), torch.full((1, 1, WIDTH), 0.003).bfloat16()
    narrow, wide = torch.compile(function, backend=normkit.compile_backend("eager"))(x, scale)
    assert [call["x"].dtype for call in calls] == [torch.bfloat16] * 2
    torch.testing.assert_close(wide, norm(x.float()) * (1 + scale.float()))
    assert torch.equal(narrow, wide.bfloat16())


def test_inductor_takes_its_mode_and_options(calls):
    seen = []
    options = {"post_grad_custom_post_pass": lambda graph: seen.append(graph)}
    with torch.no_grad():
        for settings in ({"options": options}, {"mode": "max-autotune-no-cudagraphs"}):
            compiled = torch.compile(modulate, backend=normkit.compile_backend(), **settings)
            torch.testing.assert_close(compiled(*operands()), modulate(*operands()))
    assert len(seen) == 1
    assert len(calls) == 2


def test_a_float32_residual_reads_and_writes_bfloat16(calls):
    def function(x, y, gate):
        total = (x.float() + y.float() * gate).type_as(x)
        return norm(total.float()).type_as(x), total.sin()

    x, y, gate = (
        torch.randn(2, 4, WIDTH).bfloat16(),
        torch.randn(2, 4, WIDTH).bfloat16(),
        torch.randn(2, 1, WIDTH),
    )
    torch.testing.assert_close(fused(function)(x, y, gate), function(x, y, gate))
    assert [(call["x"].dtype, call["y"].dtype, call["out_dtype"]) for call in calls] == [
        (torch.bfloat16,) * 3
    ]


def test_an_input_that_changes_later_is_read_through_its_copy():
    """The stock backward keeps the float32 copy, so the stock code may overwrite the original."""

    def function(x, scale, shift, weight):
        x = x.bfloat16()
        normed = rms(x.float())
        x += 1
        return normed * scale + x

    torch.testing.assert_close(results(fused(function)), results(function), rtol=0.02, atol=0.02)


def sum_changed_between_its_norm_and_a_cast(x, scale, shift, weight):
    total = x.detach().bfloat16() + x.detach().sin().bfloat16()
    total.add_(norm(total).cos())
    return total.float() * scale


def gathered_scale_changed(x, scale, shift, weight):
    factor = (1 + scale)[torch.tensor([1, 0])]
    factor.mul_(2)
    return rms(x) * factor


def constant_x_changed_after_the_product(x, scale, shift, weight):
    rows = x.detach().clone()
    modulated = norm(rows) * scale
    rows.zero_()
    return modulated


def halves_negated_by_keyword(x, scale, shift, weight):
    rows = rms(x)
    first, second = rows.chunk(2, -1)
    return (
        rows * shift.detach().cos() + torch.cat([torch.neg(input=second), first], -1) * shift.detach().sin()
    )


@pytest.mark.parametrize(
    ("function", "tolerance"),
    [
        (sum_changed_between_its_norm_and_a_cast, 0.05),
        (gathered_scale_changed, 1e-4),
        (constant_x_changed_after_the_product, 1e-4),
        (halves_negated_by_keyword, 1e-4),
    ],
)
def test_unusual_code_keeps_its_values(function, tolerance):
    torch.testing.assert_close(results(fused(function)), results(function), rtol=tolerance, atol=tolerance)


LAYOUTS = {
    "heads first": lambda x, s: rms(x.transpose(1, 2)).transpose(1, 2).view(2, 3, -1),
    "heads first, scaled": lambda x, s: rms(x.transpose(1, 2)) * s,
    "channels first": lambda x, s: rms(x.transpose(1, 3)),
    "channels last": lambda x, s: (norm(x) * s).to(memory_format=torch.channels_last),
    "channels last, cast": lambda x, s: (norm(x) * s).to(torch.float16, memory_format=torch.channels_last),
    "transposed scale": lambda x, s: x.transpose(0, 1).contiguous().transpose(0, 1) * norm(x),
    "residual": lambda x, s: x.transpose(1, 2) + s * x.transpose(1, 2).contiguous(),
    "residual and norm": lambda x, s: pre_norm(x.transpose(1, 2) + s * x.transpose(1, 2).sin(), s, s),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_results_keep_the_stock_strides(name, calls):
    function, x, scale = LAYOUTS[name], torch.randn(2, 3, 4, WIDTH), torch.randn(2, 1, 1, WIDTH)
    torch.testing.assert_close(fused(function)(x, scale), function(x, scale), check_stride=True)
    assert calls


@torch._functorch.config.patch(enable_autograd_cache=True)
def test_a_second_compilation_comes_from_the_cache(calls):
    counters = torch._dynamo.utils.counters["aot_autograd"]
    counters.clear()

    def function(x, scale, shift, weight):
        return rms(x.transpose(0, 1)).transpose(0, 1) * weight * (1 + scale)

    for _ in range(2):
        torch._dynamo.reset()
        compiled = torch.compile(torch.no_grad()(function), backend=normkit.compile_backend())
        torch.testing.assert_close(compiled(*operands()), function(*operands()))
    assert calls
    assert counters["autograd_cache_hit"] >= 1
    assert not counters["autograd_cache_bypass"]
