"""Replaces torchair's two native modules, which need GE. torchair still builds each GE graph."""

import json
import sys
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import Mock

from normkit.aclnn import sim_library, sim_status

_ATTR_TYPES = {
    "bool": "VT_BOOL",
    "int": "VT_INT",
    "float": "VT_FLOAT",
    "str": "VT_STRING",
    "listBool": "VT_LIST_BOOL",
    "listInt": "VT_LIST_INT",
    "listFloat": "VT_LIST_FLOAT",
}
Pairs = list[tuple[str, str]]


def registered_ir(op_type: str) -> tuple[str, Pairs, Pairs, Pairs]:
    """GE's answer about an operator's prototype, from the OpDefs of the loaded packages."""
    sim_status()
    for op in json.loads(sim_library().ascsim_host_op_defs()):
        if op["type"] == op_type:
            return (
                "SUCCESS",
                [
                    (input_["name"], "optional" if input_["optional"] else "required")
                    for input_ in op["inputs"]
                ],
                [(output["name"], "required") for output in op["outputs"]],
                [(attr["name"], _ATTR_TYPES[attr["kind"]]) for attr in op["attrs"]],
            )
    return "ERROR", [], [], []


def _refuse(*arguments: Any) -> NoReturn:
    raise RuntimeError(
        "the virtual NPU has no GE to compile, run or export a graph. With CompilerConfig's "
        "debug.run_eagerly = True, torchair builds the graph and then runs its operators one by one."
    )


def _ignore(*arguments: Any) -> None:
    pass


class _Graph:
    def __init__(self, name: str) -> None:
        pass

    load = compile = auto_tune = run = set_hint_shape = _refuse


def install() -> None:
    native = ModuleType("torchair.core._torchair")
    vars(native).update(
        TorchNpuGraphBase=_Graph,
        TorchDataType=Mock(),  # only read into a table, for a feature that needs GE
        InitializeGraphEngine=_ignore,
        FinalizeGraphEngine=_ignore,
        SetDebugLogPath=_ignore,
        check_cann_compat=lambda *arguments: "",
        export=_refuse,
        get_registered_ir_def=registered_ir,
    )
    for module in (native, ModuleType("torchair.core._npu_graph_executor")):
        sys.modules[module.__name__] = module
