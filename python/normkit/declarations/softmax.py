"""The softmax family. A list of axes holds one axis. Each gradient operator takes its forward's output."""

from .form import Attribute, Backward, Declaration, Dtype, Input, Output, dtype_of

SOFTMAX_GRAD = Declaration(
    "softmax_grad",
    "grad_x = softmax * (grad_softmax - sum(grad_softmax * softmax))",
    inputs=(
        Input("softmax", "has_axes(softmax, 1)"),
        Input("grad_softmax", "like(softmax)", dtype_of("softmax")),
    ),
    outputs=(Output("grad_x", "common(softmax, grad_softmax)", dtype_of("softmax")),),
    attributes=(Attribute("axes", (-1,)),),
    checks=("one_axis('axes', axes, softmax)",),
    unsplit="axes or [-1]",
    cpu_kernel=True,
)

SOFTMAX_V2 = Declaration(
    "softmax_v2",
    "y = exp(x) / sum(exp(x)). With half_to_float, float16 x gives float32 y.",
    inputs=(Input("x", "has_axes(x, 1)"),),
    outputs=(Output("y", "like(x)", Dtype(like=("x",), widened_by="half_to_float")),),
    attributes=(Attribute("axes", (-1,)), Attribute("half_to_float", False)),
    checks=("one_axis('axes', axes, x)",),
    # After half_to_float grad_x is float32, and autograd rounds it to x's dtype.
    backward=(
        Backward(SOFTMAX_GRAD, ("axes",), {"softmax": "y", "grad_softmax": "grad_of(y)"}, {"x": "grad_x"}),
    ),
    unsplit="axes or [-1]",
    cpu_kernel=True,
)

LOG_SOFTMAX_GRAD = Declaration(
    "log_softmax_grad",
    "y = grad - exp(x) * sum(grad), where x is the output of NkLogSoftmaxV2.",
    inputs=(Input("grad", "has_axes(grad, 1)"), Input("x", "like(grad)", dtype_of("grad"))),
    outputs=(Output("y", "common(grad, x)", dtype_of("grad")),),
    attributes=(Attribute("axis", (-1,)),),
    checks=("one_axis('axis', axis, grad)",),
    unsplit="axis or [-1]",
    cpu_kernel=True,
)

LOG_SOFTMAX_V2 = Declaration(
    "log_softmax_v2",
    "logsoftmax = logits - log(sum(exp(logits)))",
    inputs=(Input("logits", "has_axes(logits, 1)"),),
    outputs=(Output("logsoftmax", "like(logits)", dtype_of("logits")),),
    attributes=(Attribute("axes", (-1,)),),
    checks=("one_axis('axes', axes, logits)",),
    backward=(
        Backward(
            LOG_SOFTMAX_GRAD,
            keeps=(),
            passes={"grad": "grad_of(logsoftmax)", "x": "logsoftmax", "axis": "axes"},
            gives={"logits": "y"},
        ),
    ),
    unsplit="axes or [-1]",
    cpu_kernel=True,
)

CONFUSION_SOFTMAX_GRAD = Declaration(
    "confusion_softmax_grad",
    """y = grad - sum(grad * x) over the last axis, where x is the output of NkSoftmaxV2. grad and x broadcast
    against each other. The gradient of the softmax's input is y * x.""",
    inputs=(Input("grad", "has_axes(grad, 1)"), Input("x", "broadcasts_with(x, grad)", dtype_of("grad"))),
    outputs=(Output("y", "broadcast(grad, x)", dtype_of("grad")),),
    unsplit="[-1]",
)
