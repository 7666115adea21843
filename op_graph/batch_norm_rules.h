// The descriptions of the three SyncBatchNorm operators.
#pragma once

#include <cmath>

#include "call.h"

namespace nk {

inline void GatherStatsShapes(Call& call) {
    const Dims& given = call.Shape("total_sum");
    const Dims sums = given.RankKnown() ? given : Dims{kUnknownSize, kUnknownSize};
    Require(sums.size() == 2, "total_sum must be [ranks, channels], got ", sums);
    Require(std::isfinite(call.Float("momentum")), "momentum must be finite, got ", call.Float("momentum"));
    const Dims channels = sums.Axes(1, 2);
    call.RequireShape("total_square_sum", sums, "total_sum");
    call.RequireShape("sample_count", sums.Axes(0, 1), "total_sum");
    call.RequireShape("mean", channels, "total_sum");
    call.RequireShape("variance", channels, "total_sum");
    for (Operand& output : call.outputs) {
        output.sizes = channels;
    }
}

inline const Operator kSyncBatchNormGatherStats = Description("NkSyncBatchNormGatherStats")
                                                      .Input("total_sum", kAnyFloat)
                                                      .Input("total_square_sum", Like("total_sum"))
                                                      .Input("sample_count", kInt32)
                                                      .Input("mean", Like("total_sum"))
                                                      .Input("variance", Like("total_sum"))
                                                      .Output("batch_mean", Like("total_sum"))
                                                      .Output("batch_invstd", Like("total_sum"))
                                                      .Output("new_mean", Like("total_sum"))
                                                      .Output("new_variance", Like("total_sum"))
                                                      .Float("momentum", 0.1)
                                                      .Epsilon("eps", 1e-5)
                                                      .Shapes(GatherStatsShapes);

inline void BackwardReduceShapes(Call& call) {
    const Dims& sumDy = call.RequireRank("sum_dy", 1);
    for (const std::string_view name : {"sum_dy_dx_pad", "mean", "invert_std"}) {
        call.RequireShape(name, sumDy, "sum_dy");
    }
    call.SetShape("sum_dy_xmu", sumDy);
    call.SetShape("y", sumDy);
}

inline const Operator kSyncBatchNormBackwardReduce = Description("NkSyncBatchNormBackwardReduce")
                                                         .Input("sum_dy", kAnyFloat)
                                                         .Input("sum_dy_dx_pad", Like("sum_dy"))
                                                         .Input("mean", Like("sum_dy"))
                                                         .Input("invert_std", Like("sum_dy"))
                                                         .Output("sum_dy_xmu", Like("sum_dy"))
                                                         .Output("y", Like("sum_dy"))
                                                         .Shapes(BackwardReduceShapes);

// The axes [first, last) of the data along which the vectors vary.
struct ChannelAxes {
    size_t first;
    size_t last;
};

inline ChannelAxes FindChannelAxes(const Dims& data, const Dims& vector) {
    ChannelAxes axes{1, 2};
    Dims channels = vector;
    if (vector.size() == data.size()) {
        // A size that is not known yet may be 1, so it cannot extend the run.
        const auto varies = [](int64_t size) { return size != 1 && size != kUnknownSize; };
        axes.last = static_cast<size_t>(vector.rend() - std::find_if(vector.rbegin(), vector.rend(), varies));
        axes.first = static_cast<size_t>(std::find_if(vector.begin(), vector.end(), varies) - vector.begin());
        axes.first = std::min(axes.first, axes.last);
        channels = vector.Axes(axes.first, axes.last);
    }
    Require(axes.last <= data.size() && CanMatch(channels, data.Axes(axes.first, axes.last)),
            "mean must be as long as axis 1 of grad_output ", data,
            ", or have that shape with 1 on the axes before and after the channels, got ", vector);
    return axes;
}

inline void BackwardElemtShapes(Call& call) {
    const Dims& data = call.RequireRank("grad_output", 1);
    const Dims& vector = call.Shape("mean");
    call.RequireShape("save_input", data, "grad_output");
    if (data.RankKnown() && vector.RankKnown()) {
        FindChannelAxes(data, vector);
    }
    for (const std::string_view name : {"invstd", "weight", "mean_dy", "mean_dy_xmu"}) {
        call.RequireShape(name, vector, "mean");
    }
    call.SetShape("grad_input", data);
}

inline const Operator kSyncBatchNormBackwardElemt = Description("NkSyncBatchNormBackwardElemt")
                                                        .Input("grad_output", kAnyFloat)
                                                        .Input("save_input", Like("grad_output"))
                                                        .Input("mean", LikeOrFloat32("grad_output"))
                                                        .Input("invstd", Like("mean"))
                                                        .Input("weight", Like("mean"))
                                                        .Input("mean_dy", Like("mean"))
                                                        .Input("mean_dy_xmu", Like("mean"))
                                                        .Output("grad_input", Like("grad_output"))
                                                        .Shapes(BackwardElemtShapes);

}  // namespace nk
