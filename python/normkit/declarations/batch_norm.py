"""Synchronised batch norm."""

from .form import Attribute, Declaration, Dtype, Input, Output, dtype_of, epsilon

_CHANNELS = "size_of_axis(total_sum, 1)", dtype_of("total_sum")

GATHER_STATS = Declaration(
    "sync_batch_norm_gather_stats",
    """The statistics of a batch that is spread over N ranks, from sums [N, C] and counts [N].

    mean and variance [C] are the running statistics, which are only read. With no sample new_mean is mean,
    and with fewer than two new_variance is variance.""",
    inputs=(
        Input("total_sum", "ranks_by_channels(total_sum)"),
        Input("total_square_sum", "like(total_sum)", dtype_of("total_sum")),
        Input("sample_count", "size_of_axis(total_sum, 0)", Dtype(fixed="int32")),
        Input("mean", *_CHANNELS),
        Input("variance", *_CHANNELS),
    ),
    outputs=tuple(
        Output(name, *_CHANNELS) for name in ("batch_mean", "batch_invstd", "new_mean", "new_variance")
    ),
    attributes=(Attribute("momentum", 0.1, bound="finite"), epsilon(1e-5, "eps")),
)

BACKWARD_REDUCE = Declaration(
    "sync_batch_norm_backward_reduce",
    """sum_dy_xmu = sum_dy_dx_pad - mean * sum_dy, and y = sum_dy_xmu * invert_std.

    All have one shape and dtype.""",
    inputs=(
        Input("sum_dy", "has_axes(sum_dy, 1)"),
        *(
            Input(name, "like(sum_dy)", dtype_of("sum_dy"))
            for name in ("sum_dy_dx_pad", "mean", "invert_std")
        ),
    ),
    outputs=tuple(Output(name, "like(sum_dy)", dtype_of("sum_dy")) for name in ("sum_dy_xmu", "y")),
)

BACKWARD_ELEMT = Declaration(
    "sync_batch_norm_backward_elemt",
    """grad_input = (grad_output - mean_dy - (save_input - mean) * invstd^2 * mean_dy_xmu) * invstd * weight.

    The last five inputs have one shape, and one dtype: the data's or float32. They are [C], for channels on
    axis 1, or have the data's shape with 1 on the axes before and after the channels, like [1, 1, 1, C].""",
    inputs=(
        Input("grad_output", "has_axes(grad_output, 1)"),
        Input("save_input", "like(grad_output)", dtype_of("grad_output")),
        Input("mean", "per_channel(mean, grad_output)", dtype_of("grad_output", also="float32")),
        *(
            Input(name, "like(mean)", dtype_of("mean"))
            for name in ("invstd", "weight", "mean_dy", "mean_dy_xmu")
        ),
    ),
    outputs=(Output("grad_input", "like(grad_output)", dtype_of("grad_output")),),
    follows_layout=True,
)
