"""Each operator, declared once. A module here is one family, such as an operator and its gradient.

cmake/generate.py reads this package without torch, so it imports nothing else of normkit's.
"""

from importlib import import_module
from pkgutil import iter_modules

from .form import Declaration

FAMILIES: dict[str, list[Declaration]] = {
    module.name: [
        value
        for value in vars(import_module(f"{__name__}.{module.name}")).values()
        if isinstance(value, Declaration)
    ]
    for module in iter_modules(__path__)
    if module.name != "form"
}
DECLARATIONS = {declaration.op_type: declaration for family in FAMILIES.values() for declaration in family}
