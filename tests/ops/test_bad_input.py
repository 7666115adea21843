"""Bad input is refused before any kernel runs, with the argument, what came and what was expected."""

import math
import re

import pytest
import torch
from torch import ones

import normkit

ops = torch.ops.normkit
X, SCALE, STATISTIC, TABLE = ones(2, 3, 8), ones(2, 8), ones(2, 3, 1), ones(3, 4)
VALID = {
    normkit.ada_layer_norm: {"x": X, "scale": SCALE},
    ops.ada_layer_norm: {"x": X, "scale": SCALE},
    ops.ada_layer_norm_grad: {"dy": X, "x": X, "rstd": STATISTIC, "mean": STATISTIC, "scale": SCALE},
    normkit.layer_norm: {"x": X, "normalized_shape": 8},
    ops.layer_norm: {"x": X},
    normkit.rms_norm: {"x": X, "normalized_shape": [8]},
    normkit.gated_residual: {"x": X, "y": X},
    normkit.residual_norm: {"x": X, "y": X},
    normkit.norm_rope: {"x": X, "cos": TABLE, "sin": TABLE},
    normkit.gated_activation: {"x": X, "gate": X},
    normkit.gated_rms_norm: {"x": X, "gate": X},
    ops.row_norm: {"x": X},
    ops.row_norm_grad: {"grad": X, "x": X, "rstd": STATISTIC},
    ops.norm_rope_grad: {"grad": X, "cos": X, "sin": X},
    ops.layer_norm_grad: {"dy": X, "x": X, "variance": STATISTIC, "mean": STATISTIC, "begin_norm_axis": 2},
}
REFUSALS = {
    normkit.ada_layer_norm: [
        ({"x": [1.0]}, TypeError, "x must be a Tensor, got list"),
        ({"scale": None}, TypeError, "scale must be a Tensor, got NoneType"),
        ({"shift": 0.0}, TypeError, "shift must be a Tensor or None, got float"),
        ({"x": X.int()}, TypeError, "x must be float32, float16, bfloat16 or float64, got torch.int32"),
        (
            {"shift": SCALE.long()},
            TypeError,
            "shift must be float32, float16, bfloat16 or float64, got torch.int64",
        ),
        ({"x": ones(8)}, ValueError, "x must have 2 to 8 axes, got [8]"),
        ({"x": ones([1] * 9)}, ValueError, "x must have 2 to 8 axes"),
        ({"scale": ones(2, 7)}, ValueError, "scale must be [2, 8], [8], or [2, 3, 8] with 1 on any axis"),
        ({"scale": ones(3, 8)}, ValueError, "to match x, got [3, 8]"),
        ({"scale": ones(2, 3, 1)}, ValueError, "to match x, got [2, 3, 1]"),
        ({"shift": ones(())}, ValueError, "shift must be [2, 8]"),
        ({"weight": ones(1, 8)}, ValueError, "weight must be [8] to match x, got [1, 8]"),
        ({"bias": ones(8, device="meta")}, ValueError, "bias must be on cpu like x, got meta"),
        ({"eps": -1.0}, ValueError, "eps must be finite and not negative, got -1.0"),
        ({"eps": math.nan}, ValueError, "eps must be finite and not negative, got nan"),
        ({"eps": None}, TypeError, "eps must be a number, got NoneType"),
        ({"norm": "batch"}, ValueError, "norm must be one of 'layer', 'rms', got 'batch'"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be float32, float16, bfloat16 or float64"),
    ],
    ops.ada_layer_norm: [
        ({"scale": ones(8)}, ValueError, "scale must be [2, 8], [2, 1, 8] or [2, 3, 8] to match x, got [8]"),
        ({"shift": ones(2, 1, 8)}, ValueError, "shift must be [2, 8] to match scale, got [2, 1, 8]"),
        ({"shift": SCALE.half()}, TypeError, "shift must be torch.float32, got torch.float16"),
        ({"epsilon": math.inf}, ValueError, "epsilon must be finite"),
    ],
    ops.ada_layer_norm_grad: [
        ({"dy": ones(2, 4, 8)}, ValueError, "dy must be [2, 3, 8] to match x, got [2, 4, 8]"),
        ({"rstd": ones(2, 3)}, ValueError, "rstd must be [2, 3, 1] to match x, got [2, 3]"),
        (
            {"mean": STATISTIC.half()},
            TypeError,
            "mean must be torch.float32 or torch.float64, got torch.float16",
        ),
        ({"beta": ones(9)}, ValueError, "beta must be [8] to match x, got [9]"),
        ({"output_mask": [True]}, ValueError, "output_mask must have 5 entries, got 1"),
    ],
    normkit.layer_norm: [
        ({"normalized_shape": (2, 8)}, ValueError, "must be the last axes of x [2, 3, 8], got [2, 8]"),
        ({"normalized_shape": ()}, ValueError, "must be the last axes of x [2, 3, 8], got []"),
        ({"weight": ones(3, 8)}, ValueError, "weight must be [8] to match normalized_shape, got [3, 8]"),
        ({"bias": ones(8).int()}, TypeError, "bias must be float32"),
    ],
    normkit.rms_norm: [
        ({"x": None}, TypeError, "x must be a Tensor, got NoneType"),
        ({"x": X.long()}, TypeError, "x must be float32, float16, bfloat16 or float64, got torch.int64"),
        ({"normalized_shape": ones(8)}, TypeError, "normalized_shape must be sizes, got a Tensor"),
        ({"x": ones(())}, ValueError, "normalized_shape must be the last axes of x [], got [8]"),
        (
            {"normalized_shape": 7},
            ValueError,
            "normalized_shape must be the last axes of x [2, 3, 8], got [7]",
        ),
        ({"weight": ones(7)}, ValueError, "weight must be [8] to match normalized_shape, got [7]"),
        ({"eps": "small"}, TypeError, "eps must be a number, got str"),
    ],
    normkit.gated_activation: [
        ({"gate": ones(2, 1, 8)}, ValueError, "gate must be [2, 3, 8] to match x, got [2, 1, 8]"),
        ({"gate": X.long()}, TypeError, "gate must be"),
        ({"x": ones(2, 7), "gate": None}, ValueError, "x must have an even last size to hold its gate too"),
        ({"activation": "gelu"}, ValueError, "activation must be one of 'silu', 'gelu_tanh', 'sigmoid'"),
    ],
    normkit.gated_rms_norm: [
        ({"gate": None}, TypeError, "gate must be a Tensor, got NoneType"),
        ({"weight": ones(4)}, ValueError, "weight must be [8] to match x, got [4]"),
    ],
    normkit.gated_residual: [
        ({"y": None}, TypeError, "y must be a Tensor, got NoneType"),
        ({"y": ones(2, 1, 8)}, ValueError, "y must be [2, 3, 8] to match x, got [2, 1, 8]"),
        (
            {"x": ones(3, 2, 8).transpose(0, 1), "y": SCALE},
            ValueError,
            "y must be [2, 3, 8] to match x, got [2, 8]",
        ),
        ({"gate": 0.5}, TypeError, "gate must be a Tensor or None, got float"),
        (
            {"gate": ones(3, 8)},
            ValueError,
            "gate must be [2, 8], [8], or [2, 3, 8] with 1 on any axis, to match x",
        ),
        (
            {"gate": SCALE.to_sparse()},
            TypeError,
            "gate must have the layout torch.strided, got torch.sparse_coo",
        ),
    ],
    normkit.residual_norm: [
        ({"y": None, "gate": None}, TypeError, "y must be a Tensor, got NoneType"),
        ({"norm": "none"}, ValueError, "norm must be one of 'layer', 'rms', got 'none'"),
        ({"scale": ones(2, 1)}, ValueError, "with 1 on any axis but the last, to match x, got [2, 1]"),
        ({"scale_offset": None}, TypeError, "scale_offset must be a number, got NoneType"),
    ],
    normkit.norm_rope: [
        ({"sin": None}, TypeError, "sin must be a Tensor, got NoneType"),
        (
            {"cos": TABLE.cfloat()},
            TypeError,
            "cos must be float32, float16, bfloat16 or float64, got torch.complex64",
        ),
        (
            {"cos": ones(2, 4), "sin": ones(2, 4)},
            ValueError,
            "cos must be [2, 3, 8] or [2, 3, 4], with 1 on any axis",
        ),
        ({"sin": ones(3, 8)}, ValueError, "sin must be [1, 3, 4] to match cos, got [1, 3, 8]"),
        (
            {"x": ones(2, 3, 7)},
            ValueError,
            "rotary_dim must be even and from 2 to the 7 channels of x, got 7",
        ),
        ({"x": ones(2, 3, 2000)}, ValueError, "cos must be [2, 3, 2000] or [2, 3, 1000]"),
        ({"rotary_dim": 10}, ValueError, "from 2 to the 8 channels of x, got 10"),
        ({"rotary_dim": 0}, ValueError, "from 2 to the 8 channels of x, got 0"),
        ({"rotary_dim": -1}, ValueError, "rotary_dim must not be negative, got -1"),
        ({"rotary_dim": 4.5}, TypeError, "rotary_dim must be an int, got float"),
        ({"norm": "none"}, ValueError, "norm must be one of 'layer', 'rms', None, got 'none'"),
        ({"norm": None, "weight": ones(8)}, ValueError, "weight must be None without a norm"),
        ({"across_heads": True, "weight": ones(8)}, ValueError, "weight must be [24] to match x, got [8]"),
    ],
    ops.row_norm: [
        ({"x": ones([1] * 6)}, ValueError, "x must have 1 to 5 axes"),
        ({"gate": X}, ValueError, "gate must be None without y"),
        ({"scale": SCALE}, ValueError, "scale must be [2, 3, 8] with 1 on any axis but the last, to match x"),
        ({"norm": "none"}, ValueError, "y must be given when norm is 'none'"),
        ({"norm": "none", "y": X, "bias": ones(8)}, ValueError, "bias must be None when norm is 'none'"),
    ],
    ops.row_norm_grad: [
        ({"rstd": None}, ValueError, "rstd must be given with x"),
        ({"x": None}, ValueError, "rstd must be None without x"),
        ({"grad_total": X.half()}, TypeError, "grad_total must be torch.float32, got torch.float16"),
        ({"y": X}, ValueError, "y must be None without both gate and y_dtype"),
        ({"shift_shared_axes": [2]}, ValueError, "leave out the last axis of grad [2, 3, 8], got [2]"),
        ({"shift_dtype": torch.int8}, TypeError, "shift_dtype must be float32"),
    ],
    ops.norm_rope_grad: [
        ({"grad": ones(2, 3, 1026)}, ValueError, "grad may have at most 1024 channels in a head"),
        ({"weight": ones(8)}, ValueError, "weight must be None without x"),
        ({"x": X.half(), "rstd": STATISTIC}, TypeError, "x must be torch.float32, got torch.float16"),
        ({"x": X, "rstd": STATISTIC, "across_heads": True}, ValueError, "rstd must be [2, 1, 1] to match x"),
    ],
    ops.layer_norm: [
        ({"x": ones(())}, ValueError, "x must have 1 to 8 axes, got []"),
        ({"begin_norm_axis": 3}, ValueError, "begin_norm_axis must be from -3 to 2 for 3 axes, got 3"),
        ({"begin_params_axis": -4}, ValueError, "begin_params_axis must be from -3 to 2"),
        ({"gamma": ones(8)}, ValueError, "gamma must be [2, 3, 8] to match x from begin_params_axis on"),
        ({"beta": X.half()}, TypeError, "beta must be torch.float32, got torch.float16"),
        ({"impl_mode": "fast"}, ValueError, "impl_mode must be one of 'high_performance'"),
    ],
    ops.layer_norm_grad: [
        ({"dy": X.half()}, TypeError, "dy must be torch.float32, got torch.float16"),
        ({"begin_norm_axis": 1}, ValueError, "variance must be [2, 1, 1] to match x and begin_norm_axis"),
        ({"epsilon": -1.0}, ValueError, "epsilon must be finite and not negative"),
    ],
}


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [pytest.param(f, *row, id=row[2]) for f, rows in REFUSALS.items() for row in rows],
)
def test_refusal(function, change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(**(VALID[function] | change))
    assert function(**VALID[function])[0].isfinite().all()


def test_module_refuses_another_width():
    with pytest.raises(ValueError, match=re.escape("x must end in an axis of hidden_size 16, got [2, 3, 8]")):
        normkit.nn.AdaLayerNorm(16)(X, SCALE)
