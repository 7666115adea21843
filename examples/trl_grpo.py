"""TRL's GRPO on normkit's loss: call `use_normkit()` once, before training. Written for TRL 1.20.

TRL scores tokens with one function behind the model's head, so its other trainers gain as well.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import utils

import normkit


def score(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *options: Any
) -> Sequence[Any]:
    temperature, _, softcap, scale, outputs, support_ids, score_ids = options
    plain = softcap is None and support_ids is None and score_ids is None and scale > 0
    # DeepSpeed's ZeRO-3 has released the weight by the backward, and only TRL's function gathers it again.
    if not plain or set(outputs) - {"log_probs", "entropy"} or hasattr(weight, "ds_id"):
        return ChunkedLogProbFunction.apply(hidden, weight, bias, targets, *options)
    with_entropy = "entropy" in outputs
    results = normkit.linear_log_probs(
        hidden, weight, targets, bias, temperature=temperature / scale, with_entropy=with_entropy
    )
    return *(results if with_entropy else (results, None)), None, None, None, None


def use_normkit() -> None:
    if getattr(utils, "_ChunkedLogProbFunction", None) is None:
        raise RuntimeError("this version of TRL scores tokens in another way")
    utils._ChunkedLogProbFunction = SimpleNamespace(apply=score)
