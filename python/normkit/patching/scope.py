"""What the modules of one call of ``patch`` share: its options, what it has learnt, and its report."""

import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from normkit.patching import blocks
from normkit.patching.frames import Call, log
from normkit.patching.graph.backend import FAULT
from normkit.patching.graph.fusion import Finding
from normkit.patching.graph.norms import NO_KERNEL
from normkit.patching.graph.signs import CUT_THROUGH, UNKNOWN
from normkit.patching.report import PatchReport

OFF = "Dynamo is switched off"
# By the start of a reason.
_ADVICE = {
    OFF: "unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE, and leave the stance of torch.compiler alone",
    "a hook": "put hooks, sharding and offloading on whole blocks, not on their parts",
    "normkit": "report this fault, with the log of the logger normkit.patching at level DEBUG",
    "Dynamo": "run with TORCH_LOGS=graph_breaks,recompiles to see the lines, and move them out of the block",
}


class Scope:
    def __init__(self, report: PatchReport, skip: tuple[str, ...] = (), strict: bool = False) -> None:
        self.report, self.skip, self.strict = report, skip, strict
        self.failures: dict[Hashable, str] = {}
        """Why a kind of call, or one function within it, is not traced."""
        self.traces = Counter[Hashable]()
        self._logged: set[object] = set()

    def __reduce__(self) -> Any:
        return type(self), (self.report, self.skip, self.strict)

    def note_call(self, module: nn.Module, name: str, call: Call) -> None:
        for graph in {*call.graphs} - self._logged:
            self._logged.add(graph)
            log.debug("%s, before the pass:\n%s\nand after it:\n%s", name, *graph.texts)
        sites = _sites_of(module, call)
        norms = {path for graph in call.graphs for path in graph.named_norms}
        norms |= {""} if blocks.is_named_like_a_norm(module) and call.obstacle is None else set()
        norms = {path for path in norms if "norm" not in call.layout.skipped_in(path)}
        if not any(FAULT in str(site) for site in sites):
            missed = sorted(norms.difference(path for path, _ in sites))
            sites += [(path, Finding((), "norm", obstacle=UNKNOWN)) for path in missed]
        self.note(module, name, sites)
        # A dtype or a device may be that of one call only.
        left = {
            path for path, site in sites if site.what == "norm" and site.obstacle not in (None, NO_KERNEL)
        }
        names = [blocks.join(name, path) for path in sorted(left & norms)]
        if self.strict and not all(map(is_query_or_key_norm, names)):
            raise ValueError(f"patch(strict=True) cannot fuse {', '.join(names)}.\n{self.report}")

    def note(self, module: nn.Module, module_name: str, sites: list[tuple[str, Finding]]) -> None:
        sections, seen = self.report.sections(torch.is_grad_enabled()), Counter[str]()
        for path, (_, what, fused_as, obstacle) in sites:
            is_module = what == "norm" and (path or obstacle or blocks.may_be_a_norm(module))
            name = blocks.join(module_name, path)
            name += "" if is_module or (what == "loss" and name.endswith(what)) else f"/{what}"
            seen[name] += 1
            name += f"#{seen[name]}" if seen[name] > 1 else ""
            log.info("%s: %s", name, f"left, as {obstacle}" if obstacle else fused_as or "one kernel already")
            cause = next(filter((obstacle or "").startswith, _ADVICE), "")
            for section in sections:
                section.note(name, fused_as, obstacle, _ADVICE.get(cause))
            if cause in ("normkit", "Dynamo"):
                self.report.warn_once(f"normkit leaves the code of {name or 'the model'} unfused: {obstacle}")


def _sites_of(module: nn.Module, call: Call) -> list[tuple[str, Finding]]:
    """No graph holds all of a site that a cut goes through, so the module's code has a say in those."""
    has_cut = None in call.layout.parts
    sites = [
        (path, site)
        for graph in call.graphs
        for path, site in graph.sites
        if site.obstacle != CUT_THROUGH
        or (has_cut and blocks.calls_an_activation(module.get_submodule(path)))
    ]
    if has_cut and not sites and blocks.is_a_lora_layer(module) and "lora" not in call.layout.skipped_in(""):
        return [("", Finding((), "lora", obstacle=CUT_THROUGH))]
    return sites


def is_query_or_key_norm(name: str) -> bool:
    """Strict mode lets these pass: models often normalise queries and keys in a way of their own."""
    return re.search(r"(^|\.)norm_(added_)?[qk]$", name) is not None
