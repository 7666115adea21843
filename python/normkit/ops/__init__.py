"""``torch.ops.normkit.*``: one op for each declaration. Importing this package registers them."""

from importlib import import_module

from normkit.declarations import FAMILIES
from normkit.ops.operator import BY_NAME, Operator

for _family in FAMILIES:
    import_module(f"{__name__}.{_family}")

OPERATORS = tuple(BY_NAME.values())

__all__ = ["OPERATORS", "Operator"]
