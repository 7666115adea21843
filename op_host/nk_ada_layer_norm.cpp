// NkAdaLayerNorm and NkAdaLayerNormGrad: shape rules, tiling and OpDefs.
#include <string>
#include <tuple>

#include "../op_graph/ada_layer_norm_dtypes.h"
#include "operator.h"
#include "row_norm_plan.h"

namespace nk {
namespace {

// Checks x, and that scale is [B..., H], [B..., 1, H] or x's own shape.
void CheckModulation(const Dims& x, const Dims& scale) {
    RequireRank("x", x, 2);
    if (!x.RankKnown()) {
        return;
    }
    Require(x.back() <= kMaxRowWidth, "the last axis of x may have at most 2^26 elements, got ", x);
    Dims perBatch = x;
    perBatch[x.size() - 2] = 1;
    Dims squeezed = x;
    squeezed.erase(squeezed.end() - 2);
    Require(CanMatch(scale, squeezed) || CanMatch(scale, perBatch) || CanMatch(scale, x), "scale must be ",
            squeezed, ", ", perBatch, " or ", x, " to match x, got ", scale);
}

Dims WidthOf(const Dims& x) {
    return Dims{x.RankKnown() ? x.back() : kUnknownSize};
}

Dims StatisticsOf(const Dims& x) {
    return ReducedFrom(x, x.size() - 1);
}

RowNormProblem ModulatedRows(const Dims& x, const Dims& scale) {
    const size_t firstSharedAxis = scale == x ? x.size() - 1 : x.size() - 2;
    RowNormProblem problem{};
    problem.geometry = RowGeometry{x.Elements(0, firstSharedAxis), x.Elements(firstSharedAxis, x.size() - 1),
                                   x.back(), x.back(), false};
    problem.modulated = true;
    return problem;
}

}  // namespace

namespace ada_layer_norm {
namespace {

bool IsCentred(const Attributes& attrs) {
    const std::string norm = attrs.String(kNorm);
    Require(norm == "layer" || norm == "rms", "norm must be \"layer\" or \"rms\", got \"", norm, '"');
    return norm == "layer";
}

OutputDims OutputShapes(const InputDims& in, const Attributes& attrs) {
    const Dims& x = Required("x", in[kX]);
    const Dims& scale = Required("scale", in[kScale]);
    CheckModulation(x, scale);
    RequireShape("shift", in[kShift], scale, "scale");
    RequireShape("weight", in[kWeight], WidthOf(x), "x");
    RequireShape("bias", in[kBias], WidthOf(x), "x");
    return {x, IsCentred(attrs) ? StatisticsOf(x) : NoOutput(), StatisticsOf(x)};
}

const Contract& TheContract() {
    static const Contract contract{
        kDtypes,
        OutputShapes,
        {{"x", ops::REQUIRED},
         {"scale", ops::REQUIRED},
         {"shift", ops::OPTIONAL},
         {"weight", ops::OPTIONAL},
         {"bias", ops::OPTIONAL}},
        {{"out", ops::REQUIRED}, {"mean", ops::REQUIRED}, {"rstd", ops::REQUIRED}}};
    return contract;
}

Plan<RowNormTiling> MakePlan(const Call& call) {
    RowNormProblem problem = ModulatedRows(call.Shape(kX), call.Shape(kScale));
    problem.x = call.Type(kX);
    problem.out = call.OutputType(0);
    problem.parameters =
        ParameterTypes{call.Type(kScale), call.Type(kShift), call.Type(kWeight), call.Type(kBias)};
    problem.centred = IsCentred(call.attrs);
    problem.epsilon = ReadEpsilon(call.attrs, kEpsilon);
    problem.scaleOffset = call.attrs.Float(kScaleOffset);
    return PlanRowNorm(problem, call.chip);
}

std::vector<Dtypes> Combinations() {
    std::vector<Dtypes> combinations;
    for (const Dtypes& free : FloatCombinations(5)) {
        const auto [x, out, scale, weight, bias] = std::tie(free[0], free[1], free[2], free[3], free[4]);
        combinations.push_back({x, scale, scale, weight, bias, out, ge::DT_FLOAT, ge::DT_FLOAT});
    }
    return combinations;
}

}  // namespace
}  // namespace ada_layer_norm

namespace ada_layer_norm_grad {
namespace {

OutputDims OutputShapes(const InputDims& in, const Attributes& attrs) {
    const Dims& x = Required("x", in[kX]);
    const Dims& scale = Required("scale", in[kScale]);
    CheckModulation(x, scale);
    RequireShape("dy", in[kDy], x, "x");
    RequireShape("rstd", in[kRstd], StatisticsOf(x), "x");
    RequireShape("mean", in[kMean], StatisticsOf(x), "x");
    RequireShape("gamma", in[kGamma], WidthOf(x), "x");
    RequireShape("beta", in[kBeta], WidthOf(x), "x");
    return Masked({x, scale, scale, in[kGamma].value_or(NoOutput()), in[kBeta].value_or(NoOutput())}, attrs,
                  kOutputMask);
}

// As optional outputs, pd_gamma and pd_beta do not multiply the binaries that CANN compiles. Either may then
// have no memory though output_mask asks for it.
const Contract& TheContract() {
    static const Contract contract{kDtypes,
                                   OutputShapes,
                                   {{"dy", ops::REQUIRED},
                                    {"x", ops::REQUIRED},
                                    {"rstd", ops::REQUIRED},
                                    {"mean", ops::OPTIONAL},
                                    {"scale", ops::REQUIRED},
                                    {"gamma", ops::OPTIONAL},
                                    {"beta", ops::OPTIONAL}},
                                   {{"pd_x", ops::REQUIRED},
                                    {"pd_scale", ops::REQUIRED},
                                    {"pd_shift", ops::REQUIRED},
                                    {"pd_gamma", ops::OPTIONAL},
                                    {"pd_beta", ops::OPTIONAL}}};
    return contract;
}

Plan<RowNormGradTiling> MakePlan(const Call& call) {
    RowNormProblem problem = ModulatedRows(call.Shape(kX), call.Shape(kScale));
    problem.x = call.Type(kX);
    problem.out = call.Type(kDy);
    problem.parameters =
        ParameterTypes{call.Type(kScale), ElementType::kAbsent, call.Type(kGamma), call.Type(kBeta)};
    problem.centred = Present(call.Type(kMean));
    problem.scaleOffset = call.attrs.Float(kScaleOffset);
    const ParameterTypes gradients{call.OutputType(kPdScale), call.OutputType(kPdShift),
                                   call.OutputType(kPdGamma), call.OutputType(kPdBeta)};
    return PlanRowNormGrad(problem, call.OutputType(kPdX), gradients, call.chip);
}

std::vector<Dtypes> Combinations() {
    std::vector<Dtypes> combinations;
    for (const Dtypes& free : FloatCombinations(5)) {
        const auto [dy, x, scale, gamma, beta] = std::tie(free[0], free[1], free[2], free[3], free[4]);
        combinations.push_back(
            {dy, x, ge::DT_FLOAT, ge::DT_FLOAT, scale, gamma, beta, x, scale, scale, gamma, beta});
    }
    return combinations;
}

}  // namespace
}  // namespace ada_layer_norm_grad
}  // namespace nk

namespace ops {

class NkAdaLayerNorm : public OpDef {
public:
    explicit NkAdaLayerNorm(const char* name) : OpDef(name) {
        namespace op = nk::ada_layer_norm;
        nk::Define<op::TheContract, op::MakePlan>(*this, op::Combinations());
        Attr("epsilon").AttrType(OPTIONAL).Float(1e-5F);
        Attr("norm").AttrType(OPTIONAL).String("layer");
        Attr("scale_offset").AttrType(OPTIONAL).Float(1.0F);
        Attr("out_dtype").AttrType(OPTIONAL).Int(op::kDtypeOfX);
    }
};
OP_ADD(NkAdaLayerNorm);

class NkAdaLayerNormGrad : public OpDef {
public:
    explicit NkAdaLayerNormGrad(const char* name) : OpDef(name) {
        namespace op = nk::ada_layer_norm_grad;
        nk::Define<op::TheContract, op::MakePlan>(*this, op::Combinations());
        Attr("scale_offset").AttrType(OPTIONAL).Float(1.0F);
        Attr("output_mask").AttrType(OPTIONAL).ListBool(std::vector<bool>(op::kOutputCount, true));
    }
};
OP_ADD(NkAdaLayerNormGrad);

}  // namespace ops
