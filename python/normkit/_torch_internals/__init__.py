"""The private or experimental names of PyTorch's that normkit uses, but for the tools' own.

Any of them may go in the next release. So none is touched at import but through `find`, and the loss of one
fails only the feature that needs it, when it is used.
"""

from operator import attrgetter
from typing import Any, NoReturn

import torch

BEFORE_2_7 = torch.__version__ < "2.7"
MISSING: list[str] = []


def find(path: str) -> Any:
    """``torch.<path>``, or a function that says that it is gone."""

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"normkit needs torch.{path} for this, which torch {torch.__version__} lacks")

    try:
        return attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(path)
        return missing
