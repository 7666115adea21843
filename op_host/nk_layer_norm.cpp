// NkLayerNorm, NkLayerNormV3 and their gradients: shape rules, tiling and OpDefs.
#include <string>

#include "../op_graph/layer_norm_dtypes.h"
#include "operator.h"
#include "row_norm_plan.h"

namespace nk {
namespace {

// x as its two axis attributes divide it. They come first in all four operators.
class Axes {
public:
    Axes(const Dims& x, const Attributes& attrs) : x_(x) {
        RequireRank("x", x, 1);
        if (x.RankKnown()) {
            norm_ = WrapAxis("begin_norm_axis", attrs.Int(layer_norm::kBeginNormAxis), x.size());
            parameters_ = WrapAxis("begin_params_axis", attrs.Int(layer_norm::kBeginParamsAxis), x.size());
        }
    }

    Dims Statistics() const { return ReducedFrom(x_, norm_); }
    Dims Parameters() const { return x_.Axes(parameters_, x_.size()); }

    // Parameters that start after the normalised axes repeat along each row. Those that start before
    // them differ from row to row, as the scale and shift of interleaved batches do.
    RowNormProblem Rows(bool hasParameters) const {
        const int64_t width = x_.Elements(norm_, x_.size());
        Require(width <= kMaxRowWidth, "the normalised axes of x may have at most 2^26 elements, got ",
                x_.Axes(norm_, x_.size()));
        const size_t parameters = hasParameters ? parameters_ : norm_;
        const int64_t parameterRows = x_.Elements(parameters, norm_);
        Require(parameterRows <= kMaxRowWidth, "gamma and beta may span at most 2^26 rows of x, got ",
                Parameters());
        RowNormProblem problem{};
        problem.modulated = parameterRows != 1;
        problem.geometry =
            problem.modulated
                ? RowGeometry{parameterRows, x_.Elements(0, parameters), width, width, true}
                : RowGeometry{1, x_.Elements(0, norm_), width, x_.Elements(parameters, x_.size()), false};
        problem.centred = true;
        return problem;
    }

private:
    const Dims& x_;
    size_t norm_ = 0;
    size_t parameters_ = 0;
};

ParameterTypes InRole(const RowNormProblem& problem, ElementType gamma, ElementType beta) {
    constexpr ElementType kNone = ElementType::kAbsent;
    return problem.modulated ? ParameterTypes{gamma, beta, kNone, kNone}
                             : ParameterTypes{kNone, kNone, gamma, beta};
}

// x's dtype, with each dtype that its parameters may have.
std::vector<Dtypes> DataAndParameterDtypes() {
    return {{ge::DT_FLOAT, ge::DT_FLOAT},
            {ge::DT_FLOAT16, ge::DT_FLOAT},
            {ge::DT_FLOAT16, ge::DT_FLOAT16},
            {ge::DT_BF16, ge::DT_FLOAT},
            {ge::DT_BF16, ge::DT_BF16}};
}

void DeclareAxes(ops::OpDef& op) {
    op.Attr("begin_norm_axis").AttrType(ops::OPTIONAL).Int(0);
    op.Attr("begin_params_axis").AttrType(ops::OPTIONAL).Int(0);
}

constexpr const char* SpreadName(bool v3) {
    return v3 ? "rstd" : "variance";
}

}  // namespace

namespace layer_norm {
namespace {

OutputDims OutputShapes(const InputDims& in, const Attributes& attrs) {
    const Dims& x = Required("x", in[kX]);
    const Axes axes(x, attrs);
    RequireShape("gamma", in[kGamma], axes.Parameters(), "x");
    RequireShape("beta", in[kBeta], axes.Parameters(), "x");
    return {x, axes.Statistics(), axes.Statistics()};
}

template <bool kV3>
const Contract& TheContract() {
    static const Contract contract{
        kV3 ? kDtypesV3 : kDtypes,
        OutputShapes,
        {{"x", ops::REQUIRED}, {"gamma", ops::OPTIONAL}, {"beta", ops::OPTIONAL}},
        {{"y", ops::REQUIRED}, {"mean", ops::REQUIRED}, {SpreadName(kV3), ops::REQUIRED}}};
    return contract;
}

template <bool kV3>
Plan<RowNormTiling> MakePlan(const Call& call) {
    if constexpr (!kV3) {
        const std::string mode = call.attrs.String(kImplMode);
        Require(mode == "high_performance" || mode == "high_precision" || mode == "keep_fp16",
                R"(impl_mode must be "high_performance", "high_precision" or "keep_fp16", got ")", mode, '"');
    }
    RowNormProblem problem =
        Axes(call.Shape(kX), call.attrs).Rows(Present(call.Type(kGamma)) || Present(call.Type(kBeta)));
    problem.x = call.Type(kX);
    problem.out = problem.x;
    problem.parameters = InRole(problem, call.Type(kGamma), call.Type(kBeta));
    problem.spreadIsVariance = !kV3;
    problem.epsilon = ReadEpsilon(call.attrs, kEpsilon);
    return PlanRowNorm(problem, call.chip);
}

template <bool kV3>
void DefineForward(ops::OpDef& op) {
    std::vector<Dtypes> combinations;
    for (const Dtypes& withGamma : DataAndParameterDtypes()) {
        for (const Dtypes& withBeta : DataAndParameterDtypes()) {
            const ge::DataType x = withGamma[0];
            if (withBeta[0] == x) {
                combinations.push_back({x, withGamma[1], withBeta[1], x, ge::DT_FLOAT, ge::DT_FLOAT});
            }
        }
    }
    Define<TheContract<kV3>, MakePlan<kV3>>(op, combinations);
    DeclareAxes(op);
}

}  // namespace
}  // namespace layer_norm

namespace layer_norm_grad {
namespace {

template <bool kV3>
OutputDims OutputShapes(const InputDims& in, const Attributes& attrs) {
    const Dims& x = Required("x", in[kX]);
    const Axes axes(x, attrs);
    RequireShape("dy", in[kDy], x, "x");
    RequireShape(SpreadName(kV3), in[kSpread], axes.Statistics(), "x");
    RequireShape("mean", in[kMean], axes.Statistics(), "x");
    RequireShape("gamma", in[kGamma], axes.Parameters(), "x");
    return Masked({x, in[kGamma].value_or(NoOutput()), in[kGamma].value_or(axes.Parameters())}, attrs,
                  kV3 ? kOutputMaskV3 : kOutputMask);
}

template <bool kV3>
const Contract& TheContract() {
    static const Contract contract{
        kV3 ? kDtypesV3 : kDtypes,
        OutputShapes<kV3>,
        {{"dy", ops::REQUIRED},
         {"x", ops::REQUIRED},
         {SpreadName(kV3), ops::REQUIRED},
         {"mean", ops::REQUIRED},
         {"gamma", ops::OPTIONAL}},
        {{"pd_x", ops::REQUIRED}, {"pd_gamma", ops::REQUIRED}, {"pd_beta", ops::REQUIRED}}};
    return contract;
}

template <bool kV3>
Plan<RowNormGradTiling> MakePlan(const Call& call) {
    RowNormProblem problem = Axes(call.Shape(kX), call.attrs)
                                 .Rows(Present(call.Type(kGamma)) || Present(call.OutputType(kPdBeta)));
    problem.x = call.Type(kX);
    problem.out = problem.x;
    problem.parameters = InRole(problem, call.Type(kGamma), ElementType::kAbsent);
    if constexpr (!kV3) {
        problem.spreadIsVariance = true;
        problem.epsilon = ReadEpsilon(call.attrs, kEpsilon);
    }
    return PlanRowNormGrad(problem, call.OutputType(kPdX),
                           InRole(problem, call.OutputType(kPdGamma), call.OutputType(kPdBeta)), call.chip);
}

template <bool kV3>
void DefineBackward(ops::OpDef& op) {
    std::vector<Dtypes> combinations;
    for (const Dtypes& pair : DataAndParameterDtypes()) {
        const ge::DataType x = pair[0];
        const ge::DataType gamma = pair[1];
        combinations.push_back({x, x, ge::DT_FLOAT, ge::DT_FLOAT, gamma, x, gamma, gamma});
    }
    Define<TheContract<kV3>, MakePlan<kV3>>(op, combinations);
    DeclareAxes(op);
    if constexpr (!kV3) {
        op.Attr("epsilon").AttrType(ops::OPTIONAL).Float(1e-7F);
    }
    op.Attr("output_mask").AttrType(ops::OPTIONAL).ListBool(std::vector<bool>(kOutputCount, true));
}

}  // namespace
}  // namespace layer_norm_grad
}  // namespace nk

namespace ops {

class NkLayerNorm : public OpDef {
public:
    explicit NkLayerNorm(const char* name) : OpDef(name) {
        nk::layer_norm::DefineForward<false>(*this);
        Attr("epsilon").AttrType(OPTIONAL).Float(1e-7F);
        // Not "impl_mode": the Python that CANN generates for each operator has an argument of that name.
        Attr("implementation").AttrType(OPTIONAL).String("high_performance");
    }
};
OP_ADD(NkLayerNorm);

class NkLayerNormV3 : public OpDef {
public:
    explicit NkLayerNormV3(const char* name) : OpDef(name) {
        nk::layer_norm::DefineForward<true>(*this);
        Attr("epsilon").AttrType(OPTIONAL).Float(1e-5F);
    }
};
OP_ADD(NkLayerNormV3);

class NkLayerNormGrad : public OpDef {
public:
    explicit NkLayerNormGrad(const char* name) : OpDef(name) {
        nk::layer_norm_grad::DefineBackward<false>(*this);
    }
};
OP_ADD(NkLayerNormGrad);

class NkLayerNormGradV3 : public OpDef {
public:
    explicit NkLayerNormGradV3(const char* name) : OpDef(name) {
        nk::layer_norm_grad::DefineBackward<true>(*this);
    }
};
OP_ADD(NkLayerNormGradV3);

}  // namespace ops
