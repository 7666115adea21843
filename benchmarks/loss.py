"""The loss against its targets. Each part checks its results first.

modelled: time over the floor on the simulated chip, in bf16. These are not NPU timings.
cpu: forward plus backward beside torch.compile, on this machine.
peak: the memory of a checkpointed Qwen3-8B step, counted on tensors that have no values.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

import torch
from torch import Tensor
from torch.nn import functional

from normkit.tools.benchmark.measured import output_grads, wrong_outputs
from normkit.tools.benchmark.modelled import model, model_unchecked
from normkit.tools.benchmark.timing import keep_freed_memory, time_interleaved
from normkit.tools.cases import DTYPES, select_cases
from normkit.tools.cases.case import forward_backward
from normkit.tools.cli.common import print_table
from normkit.tools.compare import modelled_costs

# Those of Llama 2, Phi-3, SmolLM2, GPT-2, Llama 3, Qwen3, Qwen3.5 and Gemma 3.
VOCABULARIES = (32000, 32011, 49152, 50257, 128256, 151936, 248320, 262144)
# On a 910B1 these are just too wide for two and three slices, so their slices are the narrowest.
AWKWARD_VOCABULARIES = (34817, 52225)
TARGETS = {
    "token_log_probs/plain": 1.4,
    "token_log_probs_grad/plain": 1.15,
    "token_log_probs/entropy": 1.8,
    "token_log_probs_grad/entropy": 1.25,
}


def modelled(options: argparse.Namespace) -> None:
    drawn = random.Random(0).sample(range(32000, 262145), 10)
    rows = []
    for name, target in TARGETS.items():
        (case,), ratios = select_cases([name]), {}
        for classes in (*VOCABULARIES, *AWKWARD_VOCABULARIES, *drawn):
            if wrong := model(case, case.arguments((3, classes), torch.bfloat16), options.soc)["wrong"]:
                sys.exit(f"{name} is wrong for {classes} classes: {wrong}")
            row = model_unchecked(case, (options.tokens, classes), torch.bfloat16, options.soc)
            ratios[classes] = row["micros"] / row["floor_micros"]
        worst = max(ratios, key=ratios.__getitem__)
        figures = statistics.median(ratios.values()), ratios[151936], ratios[worst]
        rows.append([name, *(f"{figure:.3f}" for figure in figures), str(worst), str(target)])
    print_table(["case", "median", "Qwen3", "worst", "its vocabulary", "target"], rows)


def by_logsumexp(logits: Tensor, targets: Tensor, temperature: float, _: int, with_entropy: bool) -> Any:
    """The other usual spelling. Either may compile to the faster code."""
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    log_total = logits.logsumexp(-1)
    log_probs = logits.gather(-1, targets.long().unsqueeze(-1)).squeeze(-1) - log_total
    return (log_probs, log_total - (logits.softmax(-1) * logits).sum(-1)) if with_entropy else log_probs


def cpu(options: argparse.Namespace) -> None:
    if not options.default_allocator:
        keep_freed_memory()
    clock = time.process_time if options.cpu_time else time.perf_counter
    rows = []
    for variant, dtype, shape in product(("plain", "entropy"), ("bf16", "fp32"), options.shapes):
        (case,) = select_cases([f"token_log_probs/{variant}"])
        args = case.trained(case.arguments(shape, DTYPES[dtype]))
        grads = output_grads(case.step, args)
        if wrong := wrong_outputs(case.step_errors(case.step, args, grads)):
            sys.exit(f"{case.name} is wrong for {shape}: {wrong}")
        torch.compiler.reset()
        compiled = [torch.compile(f, dynamic=False, fullgraph=True) for f in (case.step.eager, by_logsumexp)]
        runs = {
            str(i): partial(forward_backward, f, args, grads)
            for i, f in enumerate([case.step.fused, *compiled])
        }
        with mock.patch.object(time, "perf_counter", clock):
            ours, *theirs = (timing.millis for timing in time_interleaved(runs, rounds=9).values())
        rows.append(
            [
                variant,
                dtype,
                str(list(shape)),
                f"{ours:.2f}",
                f"{min(theirs):.2f}",
                f"{min(theirs) / ours:.1f}",
            ]
        )
    print_table(["case", "dtype", "shape", "normkit, ms", "torch.compile, ms", "times as fast"], rows)


def peak(options: argparse.Namespace) -> None:
    sys.modules.setdefault("torch_npu", None)  # transformers would import it, and that needs CANN.
    from transformers import Qwen3Config, Qwen3ForCausalLM

    def build(**sizes: int) -> Any:
        qwen = Qwen3ForCausalLM(Qwen3Config(**sizes, head_dim=128, use_cache=False))
        qwen.activation_checkpointing_enable()
        return qwen.bfloat16().train()

    def stock(qwen: Any, tokens: Tensor) -> Tensor:
        return qwen(tokens, labels=tokens).loss

    def in_chunks(qwen: Any, tokens: Tensor) -> Tensor:
        hidden = qwen.model(tokens).last_hidden_state
        targets = functional.pad(tokens[:, 1:], (0, 1), value=-100)
        return -normkit.linear_log_probs(hidden, qwen.lm_head.weight, targets).sum() / tokens[:, 1:].numel()

    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    small, tokens = (
        build(vocab_size=500, hidden_size=64, intermediate_size=64, **layers),
        torch.randint(500, (1, 9)),
    )
    expected = stock(small, tokens)
    torch.testing.assert_close(in_chunks(small, tokens), expected)
    normkit.patch(small)
    torch.testing.assert_close(stock(small, tokens), expected, rtol=1e-3, atol=0)
    layers = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        qwen = build(vocab_size=151936, hidden_size=4096, intermediate_size=12288, **layers)
        tokens = torch.zeros(1, 8192, dtype=torch.long)

    def count(form: Callable[..., Tensor], trained: bool) -> str:
        qwen.lm_head.requires_grad_(trained)
        return f"{modelled_costs(qwen, lambda qwen: form(qwen, tokens)).peak_bytes / 1e9:.2f}"

    rows = [["stock", "labels=", "trained", count(stock, True)]]
    normkit.patch(qwen)
    rows.append(["patched", "labels=", "trained", count(stock, True)])
    rows.append(["patched", "linear_log_probs", "trained", count(in_chunks, True)])
    rows.append(["patched", "linear_log_probs", "frozen", count(in_chunks, False)])
    print_table(["model", "loss", "head", "GB"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (modelled, cpu, peak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--soc", default="Ascend910B1", help="for modelled")
    parser.add_argument("--tokens", type=int, default=1024, help="for modelled")
    parser.add_argument(
        "--shapes",
        type=lambda text: tuple(map(int, text.split(","))),
        nargs="+",
        default=[(1, 32000), (16, 262144), (512, 32011), (256, 151936)],
        help="for cpu, each as tokens,classes",
    )
    parser.add_argument(
        "--default-allocator", action="store_true", help="for cpu: let glibc unmap freed blocks"
    )
    parser.add_argument(
        "--cpu-time", action="store_true", help="for cpu, on a busy machine; set OMP_WAIT_POLICY=PASSIVE"
    )
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
