"""The ctypes launcher and the converter know no operator: here they serve another project's."""

import os
from pathlib import Path
from unittest import mock

import torch
import torchair
from probe_calls import ATTRS, ATTRS_REPORTED, call_probe
from torchair.ge._ge_graph import GeGraph

from normkit.aclnn import converters, npu
from normkit.aclnn.package import Package

PROBE = Package(Path(os.environ["PROBE_VENDOR"]))


def check_the_launcher_passes_every_kind_of_argument():
    with mock.patch.object(npu, "npu_package", return_value=PROBE):
        report = call_probe(npu.run_on_npu, torch.ones(3, device="npu"))
    assert ATTRS_REPORTED.items() <= report.items()


def check_the_converter_protects_an_input_that_the_node_overwrites():
    overload = mock.Mock(**{"_schema.arguments": []})
    converters.attach_converter(overload, "ProbeV2")
    with GeGraph() as graph, mock.patch.object(converters, "npu_package", return_value=PROBE):
        x, state = torchair.ge.Const([1.0]), torchair.ge.Const([2.0])
        overload._ge_converter(x, None, state, *ATTRS)
    copy, node = graph.op[-2:]
    assert (copy.type, list(copy.input)) == ("TensorMove", [state.tensor])
    assert (node.type, list(node.input)) == ("ProbeV2", [x.tensor, "", copy.name + ":0"])
    assert (list(node.attr["floats"].list.f), list(node.attr["ints"].list.i)) == ([2.0, 0.5], [3, 1, 4])
