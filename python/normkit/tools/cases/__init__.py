"""The table of cases that `normkit verify`, `bench` and `profile` read."""

from collections.abc import Sequence
from importlib import import_module

from normkit.declarations import FAMILIES
from normkit.tools.cases.case import DTYPES, Case, unavoidable_bytes

CASES: tuple[Case, ...] = tuple(
    case for family in FAMILIES for case in import_module(f"{__name__}.{family}").CASES
)
# The public functions that have no operator of their own name.
_RUNS_AS = {
    "rms_norm": "row_norm/rms",
    "residual_norm": "row_norm/residual",
    "gated_residual": "row_norm/gated",
    "gated_activation": "gated_norm/silu",
    "gated_rms_norm": "gated_norm/rms",
    "cross_entropy": "token_log_probs/plain",
    "linear_log_probs": "token_log_probs",
    "softmax": "softmax_v2",
    "log_softmax": "log_softmax_v2",
}


def select_cases(names: Sequence[str]) -> list[Case]:
    """The cases named by "operator" or "operator/variant"; all of them for no name."""
    for name in names:
        if not any(name in (case.name, case.operator.name) for case in CASES):
            if name in _RUNS_AS:
                raise ValueError(f"no case is called {name!r}; that function runs as {_RUNS_AS[name]}")
            variants = [case.name for case in CASES if case.operator.name == name.partition("/")[0]]
            known = variants or dict.fromkeys(case.operator.name for case in CASES)
            raise ValueError(f"no case is called {name!r}; choose from {', '.join(known)}")
    return [case for case in CASES if not names or case.name in names or case.operator.name in names]


__all__ = ["CASES", "DTYPES", "Case", "select_cases", "unavoidable_bytes"]
