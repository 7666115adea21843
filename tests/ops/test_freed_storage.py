"""A view that reaches past its storage is refused. Reading it would crash, or give wrong values."""

import pytest
import torch

import normkit
from normkit.tools.cases import CASES
from support import randn

pytestmark = pytest.mark.usefixtures("backend")
FIRST_CASES = {case.operator.name: case for case in reversed(CASES)}


def in_flat_buffer(tensor):
    """As FSDP keeps a parameter."""
    return tensor.new_empty(1024 + tensor.numel())[1024:].view(tensor.shape).copy_(tensor)


def spoilt(tensor, shrunk):
    """Its storage is freed, or is one element short."""
    storage = tensor.untyped_storage()
    storage.resize_(storage.nbytes() - tensor.element_size() if shrunk else 0)
    return tensor


@pytest.mark.parametrize("shrunk", [False, True], ids=["freed", "shrunk"])
@pytest.mark.parametrize("name", FIRST_CASES)
def test_each_operand_of_each_operator(name, shrunk):
    case = FIRST_CASES[name]
    args = case.arguments((3, 4, 8), torch.float32)
    for index, (operand, arg) in enumerate(zip(case.operator.names, args, strict=True)):
        if isinstance(arg, torch.Tensor):
            with pytest.raises(ValueError, match=f"^{operand} .* its storage has been freed or shrunk"):
                case.run((*args[:index], spoilt(in_flat_buffer(arg), shrunk), *args[index + 1 :]))


# Several of these cast, permute or join a tensor's axes before the operator sees it.
CALLS = {
    "layer_norm": (lambda x, w: normkit.layer_norm(x, 8, w), (3, 8), (8,)),
    "two axes": (lambda x, w: normkit.rms_norm(x.mT, (4, 3), w.T), (2, 3, 4), (3, 4)),
    "ada_layer_norm": (normkit.ada_layer_norm, (2, 3, 8), (8,), (2, 8)),
    "six axes": (normkit.gated_residual, (2,) * 6, (2,) * 6, (2, 1, 2, 1, 2, 2)),
    "residual_norm": (lambda *t: normkit.residual_norm(*t)[0], (2, 3, 8), (2, 3, 8), (2, 8), (2, 8)),
    "softmax": (lambda x: normkit.softmax(x, dtype=torch.float32), (3, 8)),
    "log_softmax": (normkit.log_softmax, (3, 8)),
    "norm_rope": (normkit.norm_rope, (3, 8), (3, 4), (1, 4), (8,)),
    "wide head": (normkit.norm_rope, (1, 1026), (513,), (513,)),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_operand_of_each_function(name):
    function, *shapes = CALLS[name]
    for index in range(len(shapes)):
        tensors = [in_flat_buffer(randn(*shape, dtype=torch.bfloat16)) for shape in shapes]
        spoilt(tensors[index], shrunk=False)
        with pytest.raises((ValueError, RuntimeError), match="storage"):
            function(*tensors)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("freed", ["x", "weight", "grad"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: normkit.layer_norm(x, 8, weight),
        lambda x, weight: normkit.norm_rope(x, torch.ones(4), torch.ones(4), weight),
        lambda x, weight: torch.ops.normkit.layer_norm(x, weight, None, 1, 1)[0],
    ],
    ids=["layer_norm", "norm_rope", "operator"],
)
def test_between_the_forward_and_the_backward(function, freed, create_graph):
    x, weight, grad = (in_flat_buffer(randn(*shape)).requires_grad_() for shape in ((3, 8), (8,), (3, 8)))
    out = function(x, weight)
    spoilt({"x": x, "weight": weight, "grad": grad}[freed], shrunk=False)
    with pytest.raises(ValueError, match="its storage has been freed or shrunk"):
        torch.autograd.grad(out, (x, weight), grad, create_graph=create_graph)
