"""verl on normkit's loss. Put this file on every worker's path, and set VERL_USE_EXTERNAL_MODULES=verl_loss.

verl imports it before its workers, which bind these functions by name.
"""

from typing import Any

from torch import Tensor
from verl.utils import torch_functional
from verl.utils.experimental.torch_functional import FusedLinearForPPO

import normkit


def score_with_head(
    self: Any, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> Any:
    return normkit.linear_log_probs(
        hidden_states, vocab_weights, input_ids, temperature=temperature, with_entropy=True
    )


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Any:
    return normkit.token_log_probs(logits, labels)


def entropy_from_logits(logits: Tensor, chunk_size: int = 0) -> Any:
    any_class = logits.new_zeros(logits.shape[:-1]).long()
    return normkit.token_log_probs(logits, any_class, with_entropy=True)[1]


FusedLinearForPPO.forward = score_with_head
torch_functional.logprobs_from_logits = logprobs_from_logits
torch_functional.entropy_from_logits = entropy_from_logits
torch_functional.entropy_from_logits_with_chunking = entropy_from_logits
