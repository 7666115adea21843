"""Adaptive layer norm as a node of a GE graph, through torchair. Importing normkit is all that it takes.

With no NPU, and so no GE to run the graph: normkit run examples/npu_graph_mode.py --run-eagerly
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
import torch_npu  # noqa: F401
import torchair

import normkit


def modulate(x: torch.Tensor, modulation: torch.Tensor) -> torch.Tensor:
    shift, scale = modulation.chunk(2, dim=-1)
    return normkit.ada_layer_norm(x, scale, shift, eps=1e-6)


x = torch.randn(2, 64, 1152, device="npu", requires_grad=True)
modulation = torch.randn(2, 2 * 1152, device="npu")

with tempfile.TemporaryDirectory() as dumps:
    config = torchair.CompilerConfig()
    config.debug.run_eagerly = "--run-eagerly" in sys.argv
    config.debug.graph_dump.type = "txt"  # only to show the nodes below
    config.debug.graph_dump.path = dumps
    backend = torchair.get_npu_backend(compiler_config=config)
    compiled = torch.compile(modulate, backend=backend, fullgraph=True)

    out = compiled(x, modulation)
    out.square().sum().backward()
    graphs = "".join(path.read_text() for path in Path(dumps).glob("**/*.txt"))

torch.testing.assert_close(out, modulate(x, modulation))
print("normkit's nodes in the GE graphs:", *sorted(set(re.findall(r'type: "(Nk\w+)"', graphs))))
