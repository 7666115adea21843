"""The graph pass on each spelling of a rotary embedding, alone and after a norm."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparison import backpropagate, fused

import normkit

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

HEADS, WIDTH = 3, 8


def halves(x):
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def neighbours(x):
    return x.unflatten(-1, (-1, 2)).unbind(-1)


def turned_neighbours(x, cos, sin):
    a, b = neighbours(x)
    return (x.float() * cos + torch.stack([-b, a], -1).flatten(-2).float() * sin).to(x.dtype)


def turned_halves(x, cos, sin):
    a, b = halves(x)
    return x * cos + torch.cat((-b, a), dim=-1) * sin


def assigned(x, cos, sin):
    (a, b), cos, sin = neighbours(x), cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def stacked(x, cos, sin):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1).flatten(-2).type_as(x)


def concatenated(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, dim=-1), halves(cos)[0], halves(sin)[0]
    return torch.cat([cos * a - sin * b, cos * b + sin * a], -1)


def complex_numbers(x, cos, sin, dtype=torch.float32):
    table = torch.complex(cos[..., ::2].to(dtype), sin[..., ::2].to(dtype))
    numbers = torch.view_as_complex(x.to(dtype).reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * table).flatten(-2).type_as(x)


def matrices(x, cos, sin):
    table = torch.stack([cos, sin], -1).unflatten(-2, (-1, 2))
    pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).reshape(*x.shape).type_as(x)


SPELLINGS = [turned_neighbours, turned_halves, assigned, stacked, concatenated, complex_numbers, matrices]


def rms(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def operands(tokens=5, dtype=torch.float32, width=WIDTH):
    """x, a weight for all heads, and tables whose two entries for a pair differ."""
    torch.manual_seed(tokens)
    x, weight = torch.randn(2, tokens, HEADS, width, dtype=dtype), torch.randn(HEADS * width, dtype=dtype)
    return x.requires_grad_(), weight.requires_grad_(), *torch.randn(2, tokens, 1, width)


def results(function, *options, **more):
    x, weight, *tables = operands(*options, **more)
    output = function(x, weight, *tables)
    backpropagate(output)
    return [output, x.grad, weight.grad]


def summary(call):
    return call["norm"] + " across heads" * call["across_heads"] if "cos" in call else "no rotary"


def assert_fuses(function, calls, expected, **sizes):
    ours, stock = results(fused(function), **sizes), results(function, **sizes)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
    assert ours[0].stride() == stock[0].stride()
    assert [summary(call) for call in calls] == expected


@pytest.mark.parametrize("rotate", SPELLINGS)
def test_each_spelling_is_fused_with_its_norm(rotate, calls):
    assert_fuses(lambda x, weight, *tables: rotate(rms(x, weight[:WIDTH]), *tables), calls, ["rms"])


@pytest.mark.parametrize("rotate", [turned_neighbours, assigned, complex_numbers, matrices])
def test_bfloat16_is_read_and_written_as_it_is_and_the_tables_stay_float32(rotate, calls):
    def function(x, weight, *tables):
        return rotate(rms(x, weight[:WIDTH]), *tables)

    output, expected = (run(*operands(dtype=torch.bfloat16)) for run in (fused(function), function))
    torch.testing.assert_close(output, expected, rtol=0.02, atol=0.05)
    assert [(call["x"].dtype, call["cos"].dtype) for call in calls] == [(torch.bfloat16, torch.float32)]


def joined_streams(x, weight, cos, sin):
    text, image = rms(x[:, :2], weight[:WIDTH]), rms(x[:, 2:], weight[-WIDTH:])
    return turned_neighbours(torch.cat([text, image], 1), cos, sin)


def heads_first(x, weight, cos, sin):
    return turned_halves(rms(x, weight[:WIDTH]).transpose(1, 2), cos[:, 0], sin[:, 0])


def across_heads(x, weight, cos, sin):
    return assigned(rms(x.flatten(2), weight).view(x.shape), cos, sin)


def across_heads_first(x, weight, cos, sin):
    heads = rms(x.flatten(2), weight).unflatten(2, (HEADS, -1)).transpose(1, 2)
    return complex_numbers(heads, cos[:, 0], sin[:, 0], torch.float64)


def norm_read_elsewhere(x, weight, cos, sin):
    normed = rms(x, weight[:WIDTH])
    return torch.maximum(turned_halves(normed, cos, sin), normed)


def assigned_into_the_norm(x, weight, cos, sin):
    normed = F.layer_norm(x, [WIDTH], weight[:WIDTH])
    normed[:, 2:] = turned_neighbours(normed[:, 2:], cos[2:], sin[2:])
    return normed


def mixed_pairings(x, weight, cos, sin):
    a, b = neighbours(x)
    return x * cos + torch.cat([-b, a], -1) * sin


def turned_backwards(x, weight, cos, sin):
    a, b = halves(x)
    return x * cos + torch.cat([-a, b], -1) * sin


def another_tensor_turned(x, weight, cos, sin):
    a, b = halves(x.sin())
    return x * cos + torch.cat([-b, a], -1) * sin


def table_changed_midway(x, weight, cos, sin):
    x, cos, (a, b) = x.detach(), cos.clone(), halves(x.detach())
    straight = x * cos
    cos.zero_()
    return torch.maximum(straight + torch.cat([-b, a], -1) * sin, weight[:WIDTH])


def used_in_float64(x, weight, cos, sin):
    return complex_numbers(x.double(), cos, sin, torch.float64)


def leading_channels(x, weight, cos, sin, rest=slice(4, None)):
    normed = rms(x, 1 + weight[:WIDTH]).transpose(1, 2)
    return torch.cat([turned_halves(normed[..., :4], cos[:, 0, :4], sin[:, 0, :4]), normed[..., rest]], -1)


def neighbours_to_halves(x, weight, cos, sin):
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos[..., :4], sin[..., :4]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def added_in_place(x, weight, cos, sin, sign=-1):
    heads = rms(x.flatten(2), weight).reshape(x.shape).swapaxes(1, 2)
    parts, cos, sin = heads.reshape(*heads.shape[:-1], 2, -1).float(), cos[..., :4], sin[..., :4]
    out = parts * cos
    first, second = out[..., :1, :], out[..., 1:, :]
    first.addcmul_(-sin if sign < 0 else sin, parts[..., 1:, :])
    second.addcmul_(sin, parts[..., :1, :])
    return out.reshape(*out.shape[:-2], -1).swapaxes(1, 2).flatten(2).to(x.dtype)


ROTATIONS = {
    "leading channels": (leading_channels, ["rms"]),
    "joined with other channels": (partial(leading_channels, rest=slice(4)), ["no rotary", "none"]),
    "neighbours to halves": (neighbours_to_halves, ["none"]),
    "added in place": (added_in_place, ["rms across heads"]),
    "alone": (lambda x, _, *tables: stacked(x, *tables), ["none"]),
    "layer norm": (lambda x, w, *t: stacked(F.layer_norm(x, [WIDTH], w[:WIDTH], w[-WIDTH:]), *t), ["layer"]),
    "joined streams": (joined_streams, ["rms", "rms"]),
    "heads first": (heads_first, ["rms"]),
    "across heads": (across_heads, ["rms across heads"]),
    "across heads, heads first": (across_heads_first, ["rms across heads"]),
    "norm read elsewhere": (norm_read_elsewhere, ["no rotary", "none"]),
    "assigned into the norm": (assigned_into_the_norm, ["none"]),
}
LOOK_ALIKES = [
    partial(added_in_place, sign=1),
    *(mixed_pairings, turned_backwards, another_tensor_turned, table_changed_midway, used_in_float64),
    lambda x, weight, cos, sin: turned_halves(x, cos * weight[:WIDTH], sin),
    lambda x, weight, cos, sin: turned_halves(x, cos[..., :1], sin[..., :1]),
    lambda x, weight, cos, sin: turned_halves(x[:, :, :1], cos.expand(-1, 2, -1), sin.expand(-1, 2, -1)),
]


@pytest.mark.parametrize("name", ROTATIONS)
def test_what_lies_between_norm_and_rotation(name, calls):
    function, expected = ROTATIONS[name]
    assert_fuses(function, calls, expected)


@pytest.mark.parametrize("function", LOOK_ALIKES)
def test_look_alikes_are_not_rotated_by_the_kernel(function, calls):
    torch.testing.assert_close(results(fused(function)), results(function))
    assert not [call for call in calls if "cos" in call]


def test_a_rotation_that_is_rounded_after_some_views_is_written_in_bfloat16(calls):
    output, expected = (
        run(*operands(dtype=torch.bfloat16)) for run in (fused(added_in_place), added_in_place)
    )
    torch.testing.assert_close(output, expected, rtol=0.02, atol=0.05)
    assert [call["x"].dtype for call in calls] == [torch.bfloat16]


def test_a_row_wider_than_a_head_is_split_into_heads(calls):
    def function(x, weight, cos, sin):
        cos, sin = (table.expand(-1, HEADS, -1).flatten(1) for table in (cos, sin))
        return turned_neighbours(rms(x.flatten(2), weight), cos, sin)

    assert_fuses(function, calls, ["rms across heads"], width=512)


@pytest.mark.parametrize(
    "function", [joined_streams, heads_first, across_heads, leading_channels, added_in_place]
)
def test_one_graph_serves_every_length(function, calls):
    graphs = []
    backend = normkit.compile_backend(lambda graph, inputs: graphs.append(graph) or graph.forward)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (7, 11):
        torch.testing.assert_close(results(compiled, tokens), results(function, tokens))
    assert len(graphs) == 1
    assert {call["norm"] for call in calls if "cos" in call} == {"rms"}
    assert all("cos" in call for call in calls)
