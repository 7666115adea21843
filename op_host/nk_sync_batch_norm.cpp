// The three SyncBatchNorm operators: shape rules, tiling and OpDefs.
#include <algorithm>
#include <cmath>

#include "../op_graph/batch_norm_dtypes.h"
#include "batch_norm_plan.h"
#include "operator.h"

namespace nk {
namespace {

std::vector<OperandDef> AllRequired(std::initializer_list<const char*> names) {
    std::vector<OperandDef> operands;
    for (const char* name : names) {
        operands.push_back({name, ops::REQUIRED});
    }
    return operands;
}

}  // namespace

namespace gather_stats {
namespace {

OutputDims OutputShapes(const InputDims& in, const Attributes& /*attrs*/) {
    const Dims& given = Required("total_sum", in[kTotalSum]);
    const Dims sums = given.RankKnown() ? given : Dims{kUnknownSize, kUnknownSize};
    Require(sums.size() == 2, "total_sum must be [ranks, channels], got ", sums);
    const Dims channels = sums.Axes(1, 2);
    RequireShape("total_square_sum", in[kTotalSquareSum], sums, "total_sum");
    RequireShape("sample_count", in[kSampleCount], sums.Axes(0, 1), "total_sum");
    RequireShape("mean", in[kMean], channels, "total_sum");
    RequireShape("variance", in[kVariance], channels, "total_sum");
    return {channels, channels, channels, channels};
}

const Contract& TheContract() {
    static const Contract contract{
        kDtypes, OutputShapes,
        AllRequired({"total_sum", "total_square_sum", "sample_count", "mean", "variance"}),
        AllRequired({"batch_mean", "batch_invstd", "new_mean", "new_variance"})};
    return contract;
}

Plan<GatherStatsTiling> MakePlan(const Call& call) {
    const Dims& sums = call.Shape(kTotalSum);
    const float momentum = call.attrs.Float(kMomentum);
    Require(std::isfinite(momentum), "momentum must be finite, got ", momentum);
    return PlanGatherStats({sums[0], sums[1], call.Type(kTotalSum), momentum, ReadEpsilon(call.attrs, kEps)},
                           call.chip);
}

}  // namespace
}  // namespace gather_stats

namespace backward_reduce {
namespace {

OutputDims OutputShapes(const InputDims& in, const Attributes& /*attrs*/) {
    const Dims& sumDy = Required("sum_dy", in[kSumDy]);
    RequireRank("sum_dy", sumDy, 1);
    RequireShape("sum_dy_dx_pad", in[kSumDyDxPad], sumDy, "sum_dy");
    RequireShape("mean", in[kMean], sumDy, "sum_dy");
    RequireShape("invert_std", in[kInvertStd], sumDy, "sum_dy");
    return {sumDy, sumDy};
}

const Contract& TheContract() {
    static const Contract contract{kDtypes, OutputShapes,
                                   AllRequired({"sum_dy", "sum_dy_dx_pad", "mean", "invert_std"}),
                                   AllRequired({"sum_dy_xmu", "y"})};
    return contract;
}

Plan<BackwardReduceTiling> MakePlan(const Call& call) {
    return PlanBackwardReduce(call.Shape(kSumDy).Elements(), call.Type(kSumDy), call.chip);
}

}  // namespace
}  // namespace backward_reduce

namespace backward_elemt {
namespace {

// The axes [first, last) of the data along which the vectors vary.
struct ChannelAxes {
    size_t first;
    size_t last;
};

ChannelAxes FindChannelAxes(const Dims& data, const Dims& vector) {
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

OutputDims OutputShapes(const InputDims& in, const Attributes& /*attrs*/) {
    const Dims& data = Required("grad_output", in[kGradOutput]);
    const Dims& vector = Required("mean", in[kMean]);
    RequireRank("grad_output", data, 1);
    RequireShape("save_input", in[kSaveInput], data, "grad_output");
    if (data.RankKnown() && vector.RankKnown()) {
        FindChannelAxes(data, vector);
    }
    RequireShape("invstd", in[kInvstd], vector, "mean");
    RequireShape("weight", in[kWeight], vector, "mean");
    RequireShape("mean_dy", in[kMeanDy], vector, "mean");
    RequireShape("mean_dy_xmu", in[kMeanDyXmu], vector, "mean");
    return {data};
}

const Contract& TheContract() {
    static const Contract contract{
        kDtypes, OutputShapes,
        AllRequired({"grad_output", "save_input", "mean", "invstd", "weight", "mean_dy", "mean_dy_xmu"}),
        AllRequired({"grad_input"})};
    return contract;
}

Plan<BackwardElemtTiling> MakePlan(const Call& call) {
    const Dims& data = call.Shape(kGradOutput);
    const ChannelAxes axes = FindChannelAxes(data, call.Shape(kMean));
    return PlanBackwardElemt(
        {data.Elements(0, axes.first), data.Elements(axes.first, axes.last),
         data.Elements(axes.last, data.size()), call.Type(kGradOutput), call.Type(kMean)},
        call.chip);
}

Dtypes Combination(ge::DataType data, ge::DataType vector) {
    return {data, data, vector, vector, vector, vector, vector, data};
}

}  // namespace
}  // namespace backward_elemt
}  // namespace nk

namespace ops {

class NkSyncBatchNormGatherStats : public OpDef {
public:
    explicit NkSyncBatchNormGatherStats(const char* name) : OpDef(name) {
        std::vector<nk::Dtypes> combinations;
        for (const ge::DataType dtype : nk::kFloatDtypes) {
            combinations.push_back({dtype, dtype, ge::DT_INT32, dtype, dtype, dtype, dtype, dtype, dtype});
        }
        nk::Define<nk::gather_stats::TheContract, nk::gather_stats::MakePlan>(*this, combinations);
        Attr("momentum").AttrType(OPTIONAL).Float(0.1F);
        Attr("eps").AttrType(OPTIONAL).Float(1e-5F);
    }
};
OP_ADD(NkSyncBatchNormGatherStats);

class NkSyncBatchNormBackwardReduce : public OpDef {
public:
    explicit NkSyncBatchNormBackwardReduce(const char* name) : OpDef(name) {
        std::vector<nk::Dtypes> combinations;
        for (const ge::DataType dtype : nk::kFloatDtypes) {
            combinations.push_back({dtype, dtype, dtype, dtype, dtype, dtype});
        }
        nk::Define<nk::backward_reduce::TheContract, nk::backward_reduce::MakePlan>(*this, combinations);
    }
};
OP_ADD(NkSyncBatchNormBackwardReduce);

class NkSyncBatchNormBackwardElemt : public OpDef {
public:
    explicit NkSyncBatchNormBackwardElemt(const char* name) : OpDef(name) {
        using nk::backward_elemt::Combination;
        nk::Define<nk::backward_elemt::TheContract, nk::backward_elemt::MakePlan>(
            *this, {Combination(ge::DT_FLOAT, ge::DT_FLOAT), Combination(ge::DT_FLOAT16, ge::DT_FLOAT),
                    Combination(ge::DT_FLOAT16, ge::DT_FLOAT16), Combination(ge::DT_BF16, ge::DT_FLOAT),
                    Combination(ge::DT_BF16, ge::DT_BF16)});
    }
};
OP_ADD(NkSyncBatchNormBackwardElemt);

}  // namespace ops
