"""An aclnn status and its text, as an exception."""

TILING_REFUSED = 561002
RUNTIME_ERROR = 361001
# A null or invalid argument, and a refusal by inference or tiling.
_BAD_INPUT = (161001, 161002, 561001, TILING_REFUSED)


class AclnnError(RuntimeError):
    """An aclnn call failed, and not because of its arguments."""


class KernelFault(AclnnError):
    """A kernel broke a rule of the chip in the simulator. The text names its file, line and core."""


def error_for(status: int, what: str, text: str) -> Exception:
    message = f"{what} failed with status {status}: {text.strip() or 'CANN gave no reason; see its log'}"
    return ValueError(message) if status in _BAD_INPUT else AclnnError(message)
