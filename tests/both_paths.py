"""Random calls of the operators that have a gradient rule, and what the two call paths make of them."""

import random
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import normkit
from normkit import native
from normkit.declarations.gated_norm import ACTIVATIONS
from normkit.ops import Operator

OPS = torch.ops.normkit
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@contextmanager
def python_calls():
    """Lists the operators that reach their Python kernel within the block. Each starts by allocating."""
    names, allocate = [], Operator.allocate

    def record(operator, *args):
        names.append(operator.name)
        return allocate(operator, *args)

    with mock.patch.object(Operator, "allocate", record):
        yield names


class Draws(random.Random):
    def __new__(cls, seed, device):
        return super().__new__(cls, seed)  # Python 3.10 would refuse the second argument.

    def __init__(self, seed, device):
        super().__init__(seed)
        self.device, self.dtype = device, self.choice(DTYPES)
        self.values = torch.Generator().manual_seed(seed)

    def some_dtype(self):
        return self.choice((self.dtype, self.dtype, *DTYPES))

    def tensor(self, shape, dtype=None, needs_grad=None):
        """Dense, cut from a wider tensor, transposed, or with gaps along the last axis."""
        layout = self.choice(("dense", "dense", "cut", "transposed", "gaps"))
        stored = [*shape[:-1], shape[-1] * 2] if layout in ("cut", "gaps") else list(shape)
        swapped = layout == "transposed" and len(shape) > 2
        if swapped:
            stored[-3:-1] = stored[-2], stored[-3]
        whole = torch.randn(stored, generator=self.values).to(dtype or self.some_dtype()).to(self.device)
        cuts = {"cut": slice(shape[-1], None), "gaps": slice(1, None, 2)}
        view = whole.transpose(-2, -3) if swapped else whole[..., cuts.get(layout, slice(None))]
        return view.detach().requires_grad_(self.random() < 0.7 if needs_grad is None else needs_grad)

    def maybe(self, shape, dtype=None):
        return self.tensor(shape, dtype) if self.random() < 0.6 else None

    def shape(self, least_rank):
        return [self.choice((1, 2, 3)) for _ in range(self.randint(least_rank, 4) - 1)] + [
            self.choice((4, 24))
        ]

    def shared(self, shape):
        return [self.choice((1, size)) for size in shape[:-1]] + shape[-1:]


def row_norm(draw):
    shape, norm = draw.shape(1), draw.choice(("layer", "rms", "none"))
    x, y = draw.tensor(shape), draw.tensor(shape) if norm == "none" else draw.maybe(shape)
    gate = None if y is None else draw.maybe([*draw.shared(shape)[:-1], draw.choice((1, shape[-1]))])
    shapes = draw.shared(shape), draw.shared(shape), shape[-1:], shape[-1:]
    rest = [None if norm == "none" else draw.maybe(each) for each in shapes]
    return OPS.row_norm, [
        x,
        y,
        gate,
        *rest,
        1e-3,
        norm,
        draw.choice((0.0, 1.0)),
        draw.choice((None, *DTYPES)),
    ]


def norm_rope(draw):
    shape, norm = draw.shape(2), draw.choice(("layer", "rms", "none"))
    across, turned = norm != "none" and draw.random() < 0.4, draw.choice((shape[-1], 2))
    table, dtype = [*draw.shared(shape)[:-1], draw.choice((turned, turned // 2))], draw.some_dtype()
    tables = [draw.tensor(table, dtype, needs_grad=False) for _ in range(2)]
    affine = [None if norm == "none" else draw.maybe([shape[-1] * shape[-2] ** across]) for _ in range(2)]
    return OPS.norm_rope, [
        draw.tensor(shape),
        *tables,
        *affine,
        1e-3,
        norm,
        draw.random() < 0.5,
        turned,
        across,
    ]


def gated_norm(draw):
    shape, norm = draw.shape(2), draw.choice(("rms", "none"))
    gate, weight = (
        (draw.tensor(shape), draw.maybe(shape[-1:])) if norm == "rms" else (draw.maybe(shape), None)
    )
    x = draw.tensor([*shape[:-1], shape[-1] * (2 if gate is None else 1)])
    return OPS.gated_norm, [x, gate, weight, 1e-3, norm, draw.choice(ACTIVATIONS), draw.random() < 0.5]


def ada_layer_norm(draw):
    shape, dtype = draw.shape(2), draw.some_dtype()
    rows = draw.choice((shape, [*shape[:-2], shape[-1]]))
    tensors = draw.tensor(shape), draw.tensor(rows, dtype), draw.maybe(rows, dtype)
    affine = draw.maybe(shape[-1:]), draw.maybe(shape[-1:])
    return OPS.ada_layer_norm, [*tensors, *affine, 1e-3, draw.choice(("layer", "rms")), 0.5, None]


def layer_norm_v3(draw):
    shape, dtype = draw.shape(2), draw.choice((draw.dtype, torch.float32))
    axis = draw.choice((-1, -2))
    affine = [draw.maybe(shape[axis:], dtype) for _ in range(2)]
    return OPS.layer_norm_v3, [draw.tensor(shape, draw.dtype), *affine, axis, axis, 1e-3]


def softmaxes(draw):
    op = draw.choice((OPS.softmax_v2, OPS.log_softmax_v2))
    return op, [draw.tensor(draw.shape(2)), [draw.choice((0, -1))]]


def functions(draw):
    """A public function, whose modulation or tables may lack axes."""
    shape = draw.shape(2)
    rows = [draw.choice((shape[-1:], [*draw.shared(shape)[:-2], shape[-1]], shape)) for _ in range(3)]
    table = draw.shared(shape)[draw.randrange(len(shape)) :]
    tables = [draw.tensor(table, torch.float32, needs_grad=False) for _ in range(2)]
    x, y, weight = draw.tensor(shape), draw.tensor(shape), draw.maybe(shape[-1:])
    choices = {
        normkit.residual_norm: [x, y, *map(draw.maybe, rows), weight],
        normkit.ada_layer_norm: [x, draw.tensor(rows[0]), draw.maybe(rows[1])],
        normkit.gated_residual: [x, y, draw.maybe(rows[0])],
        normkit.norm_rope: [x, *tables, weight],
        normkit.layer_norm: [x, tuple(shape[-1:]), weight],
        normkit.rms_norm: [x, tuple(shape[-1:]), weight],
        normkit.gated_rms_norm: [x, y, weight],
    }
    return draw.choice(list(choices.items()))


ROW_CALLS = (row_norm, norm_rope, gated_norm, ada_layer_norm, layer_norm_v3)


def observe(op, arguments, seed):
    """All that a user can see of a call and its backward, in which some outputs may get no gradient."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.detach()) or saved[-1], lambda t: t
    ):
        outputs = op(*arguments)
    outputs = (outputs,) if isinstance(outputs, torch.Tensor) else outputs
    with torch.no_grad():
        unrecorded = op(*arguments)
    seen = {
        "unrecorded": unrecorded,
        "outputs": outputs,
        "saved": saved,
        "needs": [output.requires_grad for output in outputs],
    }
    if used := [output for output in outputs if output.requires_grad]:
        draw = Draws(seed, used[0].device)
        used = draw.sample(used, draw.randint(1, len(used)))
        incoming = [draw.tensor(output.shape, output.dtype, needs_grad=False) for output in used]
        inputs = [t for t in arguments if isinstance(t, torch.Tensor) and t.requires_grad]
        seen["gradients"] = torch.autograd.grad(used, inputs, incoming, allow_unused=True)
    return seen


def assert_paths_agree(make_call, seed, device="cpu", around=None):
    """`around` makes a block for each path. Returns what the two blocks gave."""
    op, arguments = make_call(Draws(seed, device))
    around = around or python_calls
    with python_calls() as calls, around() as on_native:
        actual = observe(op, arguments, seed)
    assert calls == [], (op, seed)
    with native.paused(), python_calls() as calls, around() as on_python:
        expected = observe(op, arguments, seed)
    assert calls
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, msg=lambda text: f"{op}, seed {seed}: {text}"
    )
    assert [t.is_contiguous() for t in actual["outputs"]] == [t.is_contiguous() for t in expected["outputs"]]
    return on_native, on_python


def spoilt(argument, draw):
    if isinstance(argument, torch.Tensor):
        if dtype := draw.choice((None, None, None, None, torch.int32, torch.float16, torch.float64)):
            # Older releases of torch_npu cast with an operator that only CANN has.
            return argument.detach().to("meta" if argument.is_meta else "cpu").to(dtype).to(argument.device)
        return draw.choice(
            (argument[..., 1:], argument[0], argument[None], argument[..., :0], argument.to("meta"))
        )
    if isinstance(argument, list | tuple):
        return draw.choice((argument[1:], [*argument, 0], [-1] * len(argument), [7]))
    choices = {bool: (not argument,), int: (-9, -2, 0, 1, 3, 9), str: ("", "none", "rms")}
    choices |= {
        float: (-1e-60, float("nan"), float("inf"), 1e39),
        torch.dtype: (torch.int32, torch.float64, None),
    }
    return draw.choice(choices.get(type(argument), (torch.ones(2),)))


def assert_spoilt_calls_agree(case, seeds, device="cpu"):
    """With one argument changed at random, the two paths give the same outputs or the same error."""

    def answer(arguments):
        try:
            outputs = tree_leaves(case.operator.overload(*arguments))
        except (TypeError, ValueError, RuntimeError) as error:
            return repr(error)
        return [(t.shape, t.dtype, t.is_meta or t.cpu().nan_to_num().tolist()) for t in outputs]

    shape = min(case.verify_shapes, key=lambda shape: torch.Size(shape).numel())
    valid = list(case.arguments(shape, torch.bfloat16, device))
    for seed in seeds:
        draw, arguments = random.Random(seed), valid.copy()
        position = draw.randrange(len(valid))
        arguments[position] = spoilt(valid[position], draw)
        actual = answer(arguments)
        with native.paused():
            assert actual == answer(arguments), (case.name, seed, position)


def assert_core_limits_are_kept():
    """On the virtual NPU."""
    x, main, side = torch.ones(512, 256).npu(), torch.npu.current_stream(), torch.npu.Stream()
    torch.npu.set_stream_limit(side, vector_num=4)
    with normkit.simulate() as run:
        for stream in (main, side, side, main, side, main):
            with torch.npu.stream(stream):
                normkit.rms_norm(x, 256)
            torch.npu.synchronize()
    torch.npu.reset_stream_limit(side)
    assert [launch.cores <= 4 for launch in run.launches] == [False, True, True, False, True, False]
