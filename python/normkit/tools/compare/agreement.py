"""Whether the patched step has the stock one's loss and gradients, and if not, where they part.

No fixed tolerance fits both a deep model in bfloat16 and a gradient whose terms cancel. So the yardstick is
the stock step itself, run again with each result moved by about one rounding of its dtype.
"""

import math
import weakref
from bisect import bisect_left
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from normkit.accuracy import MAGNITUDE_SHARE
from normkit.patching.graph.skipping import KINDS, pattern_of
from normkit.tools.compare.dispatcher import Watcher, is_view, name_of, tensors_in
from normkit.tools.compare.forms import Forms, is_within
from normkit.tools.compare.trials import Gradients, Trials

_LOSS = "the loss"
_ROUNDINGS = 4
"""The patched step may be this many times as far from the stock one as a nudged step has been."""
_MOST_NUDGED_RUNS = 6
_EXACT = {"_to_copy", "clone", "cat", "stack", "neg", "embedding", "index", "index_select", "gather"}
_ELEMENTS_AT_ONCE = 1 << 24


class Verdict(NamedTuple):
    agrees: bool | None
    site: str | None
    explanation: str


def judge(forms: Forms, trials: Trials) -> Verdict:
    forms.unpatch()
    yardstick = _Yardstick(trials)
    # Each rank has its own verdict, but all must make the same calls.
    is_in_a_group = distributed.is_available() and distributed.is_initialized()
    is_alone = not is_in_a_group or distributed.get_world_size() == 1
    obstacle = yardstick.obstacle()
    forms.patch()
    distances = yardstick.distances()
    forms.unpatch()
    for seed in range(_MOST_NUDGED_RUNS):
        if not is_alone or (obstacle is None and yardstick.beyond(distances)):
            yardstick.widen(seed)
    if obstacle is not None:
        return Verdict(None, None, f"There is no telling whether they agree: {obstacle}.")
    if not (beyond := yardstick.beyond(distances)):
        compared = (
            f"{len(distances) - 1} gradients" if len(distances) > 1 else "no gradient, as the step gave none"
        )
        if zeros := yardstick.zero_gradients():
            compared += f". {zeros} of those are zero, as when adaLN-Zero starts: compare after some steps"
        return Verdict(True, None, f"They agree to within rounding, in the loss and {compared}.")
    worst = max(beyond, key=beyond.__getitem__)
    found = f"They do not agree: {worst} is off by {beyond[worst]:.2g} times what rounding explains."
    if not is_alone:
        return Verdict(False, None, f"{found} Compare on one rank to find the site.")
    site = _first_site(forms, yardstick)
    return Verdict(False, site, f"{found} They first part at {site or 'the model itself'}.")


class _Yardstick:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._stock = trials, self._results(trials, None)
        self._floors = {
            name: max(torch.finfo(value.dtype).eps, MAGNITUDE_SHARE) * _norm(value.nan_to_num(0.0, 0.0, 0.0))
            for name, value in self._stock.items()
        }
        self._spreads = dict.fromkeys(self._stock, 0.0)

    def zero_gradients(self) -> int:
        return sum(not value.any() for name, value in self._stock.items() if name != _LOSS)

    def distances(self, watcher: Watcher | None = None) -> dict[str, float]:
        """Of a run of the model as it is now."""
        results = self._results(self._trials, watcher)
        return {name: _distance(results.get(name), self._stock.get(name)) for name in self._stock | results}

    def obstacle(self) -> str | None:
        """Why the stock step is no yardstick. Atomic sums move a few gradients, and a new batch most."""
        moved = [name for name, times in self.beyond(self.distances()).items() if times > _ROUNDINGS]
        if not all(value.isfinite().all() for value in self._stock.values()):
            return "the stock step's loss or gradients are not finite, as when a loss scale is too large"
        if _LOSS in moved or 2 * len(moved) >= len(self._stock):
            return "two runs of the stock step differ, as when it takes a new batch each time"
        return None

    def widen(self, seed: int) -> None:
        for name, distance in self.distances(_Nudging(seed)).items():
            if name in self._stock and math.isfinite(distance):
                # The distance of a single number may be small by chance.
                chance = 1 + 2 / max(self._stock[name].numel(), 1)
                self._spreads[name] = max(self._spreads[name], chance * distance)

    def beyond(self, distances: dict[str, float]) -> dict[str, float]:
        """Those that are too far off, each with how many times."""
        bounds = {name: floor + _ROUNDINGS * self._spreads[name] for name, floor in self._floors.items()}
        return {
            name: distance / bounds[name] if bounds.get(name) else math.inf
            for name, distance in distances.items()
            if distance > bounds.get(name, 0.0)
        }

    @staticmethod
    def _results(trials: Trials, watcher: Watcher | None) -> dict[str, Tensor]:
        results = {}

        def keep(gradients: Gradients) -> None:
            results.update(
                {f"the gradient of {name}": _on_the_host(value) for name, value in gradients.items()}
            )

        return {_LOSS: _on_the_host(trials.run(watcher, keep).loss), **results}


def _on_the_host(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach().to("cpu", copy=True).to_dense()


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.to(torch.promote_types(tensor.dtype, torch.float64))))


def _distance(result: Tensor | None, stock: Tensor | None) -> float:
    if result is None or stock is None or not torch.equal(result.isfinite(), stock.isfinite()):
        return math.inf
    return _norm((result - stock).nan_to_num(0.0, 0.0, 0.0))


class _Nudging(Watcher):
    """Only what depends on a parameter: one rounding of a timestep would change its whole embedding."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._frequency = 10007.0 + 1009 * seed
        self._from_parameters: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results, given = operator(*args, **kwargs), tensors_in((args, kwargs))
        older = {tensor.untyped_storage() for tensor in given}
        if any(isinstance(tensor, nn.Parameter) or tensor.requires_grad for tensor in given) or any(
            storage in self._from_parameters for storage in older
        ):
            for result in tensors_in(results):
                storage = result.untyped_storage()
                self._from_parameters.add(storage)
                is_exact = storage in older or is_view(operator) or name_of(operator) in _EXACT
                if result.is_floating_point() and not is_exact and storage.nbytes() == result.nbytes:
                    self._nudge(result.as_strided((result.numel(),), (1,)))
        return results

    def _nudge(self, values: Tensor) -> None:
        """By a function of the value, as a rounding is. So a checkpoint recomputes the same bits."""
        for piece in torch.split(values, _ELEMENTS_AT_ONCE):
            wide = piece.to(torch.promote_types(piece.dtype, torch.float32))
            share = wide.abs().log_().mul_(self._frequency).sin_().nan_to_num_(0.0)
            piece.copy_(
                torch.addcmul(
                    wide, wide.nan_to_num(0.0, 0.0, 0.0), share, value=torch.finfo(piece.dtype).eps / 2
                )
            )


def _first_site(forms: Forms, yardstick: _Yardstick) -> str:
    """By bisection over the order in which the sites run. A block's name stands for the tracing of it."""
    blocks: list[str] = []
    for name in forms.names:
        if not any(is_within(name, block) for block in blocks):
            blocks.append(name)
    sites: dict[str, list[str]] = {}
    for site in (*forms.report.fused, *blocks):
        block = next(block for block in blocks if is_within(site, block))
        sites.setdefault(block, []).extend([site] * (site != block))
    order = [(block, site) for block, names in sites.items() for site in (block, *names)]

    def differs_up_to(place: int) -> bool:
        block, later = order[place][0], order[place + 1 :]
        earlier = {_skip_of(site) for owner, site in order[: place + 1] if owner == block}
        skips = {owner: ["*"] for owner, _ in later}
        skips[block] = [*{_skip_of(site) for owner, site in later if owner == block} - earlier]
        forms.patch_but(skips)
        return bool(yardstick.beyond(yardstick.distances()))

    return order[bisect_left(range(len(order) - 1), True, key=differs_up_to)][1] if order else ""


def _skip_of(site: str) -> str:
    name, _, kind = site.partition("#")[0].partition("/")
    return kind if kind in KINDS else pattern_of(name)
