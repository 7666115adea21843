"""normkit.compare: a user's own step, as it is and patched."""

import statistics
from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor, nn

from normkit.patching.model import check_is_module
from normkit.tools.compare.agreement import judge
from normkit.tools.compare.costs import Costs, count
from normkit.tools.compare.forms import Forms, both_forms
from normkit.tools.compare.result import Comparison
from normkit.tools.compare.trials import Trials
from normkit.tools.compare.without_values import without_values

# Fixed, so that all ranks of a distributed job make the same calls.
_TIMED_ROUNDS = 3


def compare(model: nn.Module, step: Callable[[nn.Module], Tensor]) -> Comparison:
    """Run a training step as it is and patched, print what that saves, and say whether the two agree.

    Parameters, buffers, gradients, random state and any patch are left as they were. A model on the meta
    device computes nothing: its times are modelled for an Ascend 910B, and ``agrees`` is None.

    Args:
        model: With your own swapped operators, LoRA and checkpointing. If it is patched already, that patch
            is the one compared.
        step: ``step(model)`` returns the loss, of the same batch each time. It is called about a dozen times.
            It may run the backward and the optimiser itself; else the backward is run for it.

    Returns:
        ``.agrees``; ``.site``, where the two first part; ``.report``, as from ``patch``; and ``.stock`` and
        ``.patched``, each with ``.seconds``, ``.peak_bytes``, ``.bytes_moved`` and ``.launches``.
    """
    check_is_module(model)
    if not callable(step):
        raise TypeError(f"step must be a function from the model to its loss, got {type(step).__name__}")
    is_meta = _is_on_meta(model)
    with (
        without_values() if is_meta else nullcontext(),
        both_forms(model) as forms,
        Trials(model, step, has_values=not is_meta).warmed_up() as trials,
    ):
        result = _modelled(forms, trials) if is_meta else _measured(forms, trials)
    print(result)
    return result


def modelled_costs(model: nn.Module, step: Callable[[nn.Module], Tensor]) -> Costs:
    """One half of `compare`: the costs of a model on the meta device, in whichever form it is."""
    with without_values(), Trials(model, step, has_values=False).warmed_up() as trials:
        return count(trials)


def _is_on_meta(model: nn.Module) -> bool:
    """An offloaded model has its weights there too, but only until its hooks fetch them."""
    is_offloaded = any(hasattr(part, "_hf_hook") for part in model.modules())
    return not is_offloaded and any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def _modelled(forms: Forms, trials: Trials) -> Comparison:
    stock = count(trials)
    forms.patch()
    return Comparison(stock, count(trials), forms.report, device=None)


def _measured(forms: Forms, trials: Trials) -> Comparison:
    stock = count(trials)
    forms.patch()
    trials.run()  # The first call may compile the native call path, which is no operator's time.
    patched = count(trials)
    verdict = judge(forms, trials)
    rounds = []
    for _ in range(_TIMED_ROUNDS):
        forms.unpatch()
        seconds = trials.run().seconds
        forms.patch()
        rounds.append((seconds, trials.run().seconds))
    stock.seconds, patched.seconds = map(statistics.median, zip(*rounds, strict=True))
    return Comparison(stock, patched, forms.report, trials.device, *verdict)
