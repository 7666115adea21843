"""Compiles with the real torchair, and runs each Nk node of the GE graphs that it dumps.

A node is run from the dump alone: its type, its edges and its attributes. An edge carries what the
eager run of the same graph computed there.
"""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch_npu  # noqa: F401 (provides torchair)
import torchair
from google.protobuf import text_format
from torch.utils._pytree import tree_leaves, tree_map_only
from torchair._ge_concrete_graph.ge_ir_pb2 import DataType, GraphDef
from torchair.npu_fx_compiler import _NpuFxCompiler

from normkit import aclnn
from normkit.aclnn import host

ATTR_READERS = {
    "bool": lambda value: value.b,
    "int": lambda value: value.i,
    "float": lambda value: value.f,
    "str": lambda value: value.s.decode(),
    "listBool": lambda value: list(value.list.b),
    "listInt": lambda value: list(value.list.i),
    "listFloat": lambda value: list(value.list.f),
}
ATTR_FIELDS = {"bool": "b", "int": "i", "float": "f", "str": "s"}
# torchair merges views, so the nodes that make them have no counterpart in the eager run.
GLUE = {
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "Transpose": lambda x, axes: x.permute(axes.tolist()),
    "Pack": lambda *sizes: torch.stack([size.long() for size in sizes]),
    "Shape": lambda x: torch.tensor(x.shape),
    "Gather": lambda x, index: x[index],
    "TensorMove": torch.clone,
}


def spec_of(tensor):
    return None if tensor is None else (tensor.shape, tensor.dtype)


@dataclass
class GraphRun:
    """One run of one graph."""

    graph: GraphDef
    inputs: list
    values: dict
    """The eager value of each FX node."""

    @property
    def nodes(self):
        return [op for op in self.graph.op if op.type.startswith("Nk")]

    def _producer(self, edge):
        name, _, port = edge.rpartition(":")
        return next(op for op in self.graph.op if op.name == name), int(port)

    def value_on(self, edge):
        op, port = self._producer(edge)
        if op.type == "Data":
            return torch.as_tensor(self.inputs[op.attr["index"].i])
        if op.type == "Const":
            tensor = op.attr["value"].t
            dtype = DataType.Name(tensor.desc.dtype).removeprefix("DT_").lower()
            return torch.tensor(np.frombuffer(tensor.data, dtype).reshape(list(tensor.desc.shape.dim)))
        if op.type in GLUE:
            return GLUE[op.type](*map(self.value_on, op.input))
        origin = op.output_desc[port].attr["_fx_tensor_name"].s.decode()
        fx_name, index = re.fullmatch(r"(\w+)-.*OUTPUT\.(\d+)", origin).groups()
        return tree_leaves(next(value for node, value in self.values.items() if node.name == fx_name))[
            int(index)
        ]

    def declared_shape(self, edge):
        """What GE knows of a shape when it compiles: -1 where it is dynamic."""
        op, port = self._producer(edge)
        sizes = re.search(r"Size\(\[(.*?)\]", op.output_desc[port].attr["_meta"].s.decode())[1]
        return [int(size) if size.isdigit() else -1 for size in sizes.split(", ") if size]

    def replay(self):
        """Runs each Nk node and compares it with eager. Returns whether any had an unknown dimension."""
        eager = [
            tree_leaves(value)
            for node, value in self.values.items()
            if str(node.target).startswith("normkit.")
        ]
        return any([self._replay(*pair) for pair in zip(self.nodes, eager, strict=True)])  # noqa: C419

    def _replay(self, node, expected):
        definition = host.op_def(node.type)
        for group, descriptors in (("inputs", node.input_desc), ("outputs", node.output_desc)):
            assert [desc.name for desc in descriptors] == [operand["name"] for operand in definition[group]]
        assert {name for name in node.attr if name[0] != "_"} == {
            attr["name"] for attr in definition["attrs"]
        }
        attrs = []
        for attr in definition["attrs"]:
            assert node.attr[attr["name"]].WhichOneof("value") == ATTR_FIELDS.get(attr["kind"], "list")
            attrs.append(ATTR_READERS[attr["kind"]](node.attr[attr["name"]]))

        inputs = [self.value_on(edge).contiguous() if edge else None for edge in node.input]
        specs = list(map(spec_of, inputs))
        shapes, dtypes = (
            host.infer_shapes(node.type, specs, attrs),
            host.infer_dtypes(node.type, specs, attrs),
        )
        # For any other dtypes GE would cast operands, or find no kernel.
        given = [spec and spec[1] for spec in specs] + dtypes
        columns = [operand["dtypes"] for operand in definition["inputs"] + definition["outputs"]]
        assert any(
            all(dtype in (None, getattr(torch, name)) for dtype, name in zip(given, listed, strict=True))
            for listed in zip(*columns, strict=True)
        ), f"{node.type} lists no combination {given}"
        outputs = [torch.empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        # With static shapes, GE gives no memory to an optional output that no node reads.
        read = {edge for op in self.graph.op for edge in op.input}
        for port, operand in enumerate(definition["outputs"]):
            if operand["optional"] and f"{node.name}:{port}" not in read:
                outputs[port] = expected[port] = None
        tiling = host.tile(node.type, specs, attrs, list(map(spec_of, outputs)), in_graph=True)
        # So the launch below, which is an aclnn call, runs the kernel on the tiling that GE would get.
        assert tiling == host.tile(node.type, specs, attrs)
        aclnn.run_on_sim(node.type, inputs, attrs, outputs)
        torch.testing.assert_close(outputs, expected, rtol=0, atol=0)

        declared = [
            spec and (self.declared_shape(edge), spec[1])
            for edge, spec in zip(node.input, specs, strict=True)
        ]
        for early, final in zip(host.infer_shapes(node.type, declared, attrs), shapes, strict=True):
            assert all(size in (-1, actual) for size, actual in zip(early, final, strict=True))
        # After a Reshape, GE may know none of the first input's sizes, and all of the others'.
        host.infer_shapes(node.type, [([-1] * len(specs[0][0]), specs[0][1]), *specs[1:]], attrs)
        return any(-1 in spec[0] for spec in declared if spec)


def on_cpu(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), values)


def run_compiled(function, use, dynamic):
    """Calls `use` on the compiled function, and returns a GraphRun for each graph that ran."""
    runs, compile_graph = [], _NpuFxCompiler.__call__

    def compile_and_record(compiler, module, examples):
        with tempfile.TemporaryDirectory() as folder:
            compiler.config.debug.graph_dump.path = folder
            compile_graph(compiler, module, examples)
            (dump,) = Path(folder).glob("**/*original*.txt")
            graph = text_format.Parse(dump.read_text(), GraphDef())

        def run(inputs):
            interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
            outputs = interpreter.run(*inputs)
            runs.append(GraphRun(graph, on_cpu(list(inputs)), on_cpu(interpreter.env)))
            return outputs

        run._boxed_call = True
        return run

    config = torchair.CompilerConfig()
    config.debug.graph_dump.type = "txt"
    config.debug.run_eagerly = True
    torch._dynamo.reset()
    with mock.patch.object(_NpuFxCompiler, "__call__", compile_and_record):
        backend = torchair.get_npu_backend(compiler_config=config)
        use(torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True))
    return runs
