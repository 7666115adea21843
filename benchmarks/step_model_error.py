"""Sets the times that normkit.compare models beside what others have measured on an Ascend 910B."""

from statistics import mean

from forms import in_form  # isort: skip (it starts torch)

import torch
from torch import nn
from torch.nn import functional
from transformers import Qwen2Config, Qwen2ForCausalLM
from whole_step import language_model, qwen3

from normkit.tools.cli.common import print_table
from normkit.tools.compare import modelled_costs

BF16, FP32 = torch.bfloat16, torch.float32


def causal(*operands):
    return functional.scaled_dot_product_attention(*operands, is_causal=True)


# From cann-bench (commit d59d44c), on a 910B2: the work, its operands, and microseconds.
OPERATORS = [
    ("product", torch.mm, BF16, [(1024, 1024)] * 2, 15.3),
    ("product", torch.mm, BF16, [(2048, 2048)] * 2, 80.8),
    ("product", torch.mm, BF16, [(4096, 4096)] * 2, 526),
    ("product", torch.mm, BF16, [(8192, 8192)] * 2, 4038),
    ("product", torch.mm, BF16, [(512, 4096), (4096, 4096)], 95.3),
    ("attention", functional.scaled_dot_product_attention, BF16, [(4, 64, 512, 128)] * 3, 258),
    ("causal attention", causal, BF16, [(4, 32, 1024, 128)] * 3, 430),
    ("GELU", functional.gelu, BF16, [(4096, 4096)], 62.3),
    ("GELU", functional.gelu, FP32, [(8192, 8192)], 354),
    ("softmax", lambda x: x.softmax(-1), BF16, [(4096, 4096)], 91.8),
    ("softmax", lambda x: x.softmax(-1), FP32, [(8192, 8192)], 423),
    ("maximum", torch.maximum, BF16, [(4096, 4096)] * 2, 66.0),
    ("transpose", lambda x: x.T.contiguous(), BF16, [(4096, 4096)], 70.6),
]


def micros(function, dtype, shapes):
    operands = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    return 1e6 * modelled_costs(nn.Identity(), lambda _: function(*operands)[(0,) * len(shapes[0])]).seconds


def saved(model, step, before, after):
    """The share of a step's time that goes when more is swapped by hand."""
    seconds = []
    for swaps in (before, after):
        with in_form(model.train(), "by hand", swaps):
            seconds.append(modelled_costs(model, step).seconds)
    return 1 - seconds[1] / seconds[0]


def main():
    rows, errors = [], []
    for work, function, dtype, shapes, measured in OPERATORS:
        modelled = micros(function, dtype, shapes)
        errors.append(abs(modelled / measured - 1))
        rows.append(
            [f"{work} {list(shapes[0])}", f"{measured}", f"{modelled:.1f}", f"{modelled / measured - 1:+.0%}"]
        )
    print_table(["operator", "measured us", "modelled us", "error"], rows)
    print(f"mean error: {mean(errors):.0%}\n")

    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    with torch.device("meta"):
        decoder = Qwen2ForCausalLM(Qwen2Config(**sizes, num_attention_heads=28, num_key_value_heads=4))
        veomni, drive = qwen3(is_full=True), language_model(decoder, 62, 420)
    # VeOmni's pull request 308 names no size of Qwen3, so this takes 8B. DriveVLA-W0's npu-port.md gives
    # throughputs of Qwen2.5-VL-7B with a UNet, of which this has only the decoder.
    gains = [
        ("Qwen3, norm and rotary", veomni, [], ["norm", "rotary"], 0.1525),
        ("Qwen2.5-VL, norm", drive, [], ["norm"], 1 - 1 / 1.068),
        ("Qwen2.5-VL, then rotary", drive, ["norm"], ["norm", "rotary"], 1 - 1 / 1.063),
        ("Qwen2.5-VL, then swiglu", drive, ["norm", "rotary"], ["norm", "rotary", "swiglu"], 1 - 1 / 0.974),
    ]
    shares = [(name, measured, saved(*job, before, after)) for name, job, before, after, measured in gains]
    rows = [[name, f"{measured:.1%}", f"{modelled:.1%}"] for name, measured, modelled in shares]
    print_table(["swap", "time saved, measured", "modelled"], rows)
    print(f"mean error: {mean(abs(one - other) for _, one, other in shares):.1%} of the step")


if __name__ == "__main__":
    main()
