"""The loss: each token's log-probability and entropy, from one pass over the logits."""

from .form import FLOAT32, INDEX, Attribute, Backward, Condition, Declaration, Input, Output, dtype_of

_LOGITS_AND_TARGETS = (
    Input("logits", "has_axes(logits, 2)", view="dense_rows(logits)"),
    Input("targets", "tokens(logits)", INDEX, view="True"),
)
_ATTRIBUTES = (Attribute("temperature", 1.0, bound="finite and positive"), Attribute("ignore_index", -100))


def _for_each_token(name: str, optional: bool = False) -> Input:
    return Input(name, "tokens(logits)", FLOAT32, optional, view="True")


TOKEN_LOG_PROBS_GRAD = Declaration(
    "token_log_probs_grad",
    """The gradient of NkTokenLogProbs. An absent gradient counts as zero, and an ignored token's row is zero.

    The logits may be a part of the vocabulary that the statistics were taken over. So a target that is out of
    range is no error here: it lies in another part.""",
    inputs=(
        *_LOGITS_AND_TARGETS,
        _for_each_token("maximum"),
        _for_each_token("total"),
        _for_each_token("moment", optional=True),
        _for_each_token("grad_log_probs", optional=True),
        _for_each_token("grad_entropy", optional=True),
    ),
    outputs=(Output("grad_logits", "like(logits)", dtype_of("logits")),),
    attributes=_ATTRIBUTES,
    conditions=(Condition("grad_entropy is not None", "with grad_entropy", given=("moment",)),),
    unsplit="[-1]",
    cpu_kernel=True,
)

TOKEN_LOG_PROBS = Declaration(
    "token_log_probs",
    """log_softmax(logits / temperature) at each target, and that distribution's entropy.

    logits are [..., V], and all else is [...]. With d = (logits - maximum) / temperature, total is
    sum(exp(d)) and moment is sum(d * exp(d)). Without with_entropy, entropy and moment are [0]. Every output
    is 0 for a target of ignore_index. Any other that is out of range makes all but moment NaN.""",
    inputs=_LOGITS_AND_TARGETS,
    outputs=(
        Output("log_probs", "tokens(logits)", FLOAT32),
        Output("entropy", "tokens(logits)", FLOAT32, "with_entropy"),
        Output("maximum", "tokens(logits)", FLOAT32),
        Output("total", "tokens(logits)", FLOAT32),
        Output("moment", "tokens(logits)", FLOAT32, "with_entropy"),
    ),
    attributes=(*_ATTRIBUTES, Attribute("with_entropy", False)),
    backward=(
        Backward(
            TOKEN_LOG_PROBS_GRAD,
            keeps=("logits", "targets", "maximum", "total", "moment", "temperature", "ignore_index"),
            passes={"grad_log_probs": "grad_of(log_probs)", "grad_entropy": "grad_of(entropy)"},
            gives={"logits": "grad_logits"},
        ),
    ),
    unsplit="[-1]",
    cpu_kernel=True,
)
