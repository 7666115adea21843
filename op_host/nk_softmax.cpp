// The softmax family: shape rules, tiling and OpDefs.
#include <algorithm>

#include "../op_graph/softmax_dtypes.h"
#include "operator.h"
#include "softmax_plan.h"

namespace nk::softmax {
namespace {

// One operator of the family. `second` is null for a forward, and `axes` for ConfusionSoftmaxGrad.
struct Member {
    const DtypeRule& dtypes;
    const char* first;
    const char* second;
    const char* output;
    const char* axes;
    SoftmaxNeeds needs;
};

// clang-format off
// Each must match its formula in op_kernel/softmax/formulas.h.
//                                          inputs, temporary, total arrays, plain passes
constexpr SoftmaxNeeds kSoftmaxNeeds       {1, false, kForwardTotalArrays,  2};
constexpr SoftmaxNeeds kLogSoftmaxNeeds    {1, true,  kForwardTotalArrays,  2};
constexpr SoftmaxNeeds kGradNeeds          {2, true,  kGradientTotalArrays, 2};
constexpr SoftmaxNeeds kLogGradNeeds       {2, false, kGradientTotalArrays, 3};
constexpr SoftmaxNeeds kConfusionGradNeeds {2, false, kGradientTotalArrays, 1};

constexpr Member kSoftmaxOp       {kSoftmax,              "x",       nullptr,        "y",          "axes",  kSoftmaxNeeds};
constexpr Member kLogSoftmaxOp    {kLogSoftmax,           "logits",  nullptr,        "logsoftmax", "axes",  kLogSoftmaxNeeds};
constexpr Member kSoftmaxGradOp   {kSoftmaxGrad,          "softmax", "grad_softmax", "grad_x",     "axes",  kGradNeeds};
constexpr Member kLogSoftmaxGradOp{kLogSoftmaxGrad,       "grad",    "x",            "y",          "axis",  kLogGradNeeds};
constexpr Member kConfusionGradOp {kConfusionSoftmaxGrad, "grad",    "x",            "y",          nullptr, kConfusionGradNeeds};
// clang-format on

int64_t ListedAxis(const char* name, const Attributes& attrs) {
    const std::vector<int64_t> axes = attrs.List<int64_t>(kAxes);
    Require(axes.size() <= 1, name, " must hold one axis, got ", Dims(axes.begin(), axes.end()));
    return axes.empty() ? -1 : axes.front();
}

// The size along the axis that is `fromEnd` before the last, as broadcasting sees it.
int64_t SizeFromEnd(const Dims& dims, size_t fromEnd) {
    return fromEnd < dims.size() ? dims[dims.size() - 1 - fromEnd] : 1;
}

// All that the two shapes, which can match, tell between them.
Dims Common(Dims a, const Dims& b) {
    if (!a.RankKnown()) {
        return b;
    }
    for (size_t axis = 0; b.RankKnown() && axis < a.size(); ++axis) {
        a[axis] = std::max(a[axis], b[axis]);
    }
    return a;
}

Dims BroadcastShape(const Dims& grad, const Dims& x) {
    if (!grad.RankKnown() || !x.RankKnown()) {
        return Dims{kUnknownRank};
    }
    Dims shape(std::max(grad.size(), x.size()));
    for (size_t fromEnd = 0; fromEnd < shape.size(); ++fromEnd) {
        const int64_t a = SizeFromEnd(grad, fromEnd);
        const int64_t b = SizeFromEnd(x, fromEnd);
        Require(a == b || a == 1 || b == 1 || a == kUnknownSize || b == kUnknownSize,
                "x must broadcast with grad ", grad, ", got ", x);
        shape[shape.size() - 1 - fromEnd] = a == 1 ? b : b == 1 ? a : std::max(a, b);
    }
    return shape;
}

template <const Member& kMember>
OutputDims OutputShapes(const InputDims& in, const Attributes& attrs) {
    const Dims& first = Required(kMember.first, in.front());
    const Dims& last = Required("an input", in.back());
    RequireRank(kMember.first, first, 1);
    if (kMember.axes == nullptr) {
        RequireRank(kMember.second, last, 1);
        return {BroadcastShape(first, last)};
    }
    if (kMember.second != nullptr) {
        RequireShape(kMember.second, last, first, kMember.first);
    }
    const Dims shape = Common(first, last);
    const int64_t axis = ListedAxis(kMember.axes, attrs);
    if (shape.RankKnown()) {
        WrapAxis(kMember.axes, axis, shape.size());
    }
    return {shape};
}

// Neighbouring axes that each input treats alike count as one. The innermost of them lies along the runs.
void PlaceBroadcast(const Dims& grad, const Dims& x, const Dims& shape, SoftmaxProblem& problem) {
    struct Merged {
        int64_t size;
        bool inGrad;
        bool inX;
    };
    std::vector<Merged> axes;
    for (size_t fromEnd = 1; fromEnd < shape.size(); ++fromEnd) {
        const Merged axis{SizeFromEnd(shape, fromEnd), SizeFromEnd(grad, fromEnd) > 1,
                          SizeFromEnd(x, fromEnd) > 1};
        if (!axes.empty() && axes.back().inGrad == axis.inGrad && axes.back().inX == axis.inX) {
            axes.back().size *= axis.size;
        } else if (axis.size > 1) {
            axes.push_back(axis);
        }
    }
    const auto place = [&](const Dims& dims, bool Merged::* isIn) {
        Broadcasting input{};
        input.isBroadcast = dims.Elements() < shape.Elements();
        input.spansAxis = dims.back() == shape.back();
        int64_t inside = dims.back();
        for (size_t index = 0; index < axes.size(); ++index) {
            const int64_t stride = axes[index].*isIn ? inside : 0;
            inside *= axes[index].*isIn ? axes[index].size : 1;
            if (index == 0) {
                input.slabStride = stride;
            } else {
                input.runAxes[input.runAxisCount++] = RunAxis{axes[index].size, stride};
            }
        }
        return input;
    };
    problem.values = place(grad, &Merged::inGrad);
    problem.other = place(x, &Merged::inX);
    if (!axes.empty()) {
        problem.runs = problem.slabs / axes.front().size;
        problem.slabs = axes.front().size;
    }
}

template <const Member& kMember>
Plan<SoftmaxTiling> MakePlan(const Call& call) {
    const Dims& shape = call.outputDims.front();
    const bool broadcasts = kMember.axes == nullptr;
    const size_t axis = broadcasts
                            ? shape.size() - 1
                            : WrapAxis(kMember.axes, ListedAxis(kMember.axes, call.attrs), shape.size());
    SoftmaxProblem problem{};
    problem.in = call.Type(0);
    problem.out = call.OutputType(0);
    problem.needs = kMember.needs;
    if (shape.Elements() > 0) {
        problem.runs = 1;
        problem.slabs = shape.Elements(0, axis);
        problem.axis = shape[axis];
        problem.inner = shape.Elements(axis + 1, shape.size());
        Require(problem.axis <= kMaxSoftmaxStride && problem.inner <= kMaxSoftmaxStride,
                "the reduced axis, and the axes after it together, may each have at most 2^29 elements, got "
                "axis ",
                axis, " of ", shape);
        if (broadcasts) {
            PlaceBroadcast(call.Shape(0), call.Shape(1), shape, problem);
        }
    }
    return PlanSoftmax(problem, call.chip);
}

template <const Member& kMember>
const Contract& TheContract() {
    static const Contract contract = [] {
        Contract made{kMember.dtypes,
                      OutputShapes<kMember>,
                      {{kMember.first, ops::REQUIRED}},
                      {{kMember.output, ops::REQUIRED}}};
        if (kMember.second != nullptr) {
            made.inputs.push_back({kMember.second, ops::REQUIRED});
        }
        return made;
    }();
    return contract;
}

template <const Member& kMember>
void DefineMember(ops::OpDef& op, std::vector<Dtypes> combinations = {}) {
    for (const ge::DataType dtype : kFloatDtypes) {
        combinations.emplace_back(kMember.dtypes.inputCount + 1, dtype);
    }
    Define<TheContract<kMember>, MakePlan<kMember>>(op, combinations);
    if (kMember.axes != nullptr) {
        op.Attr(kMember.axes).AttrType(ops::OPTIONAL).ListInt({-1});
    }
}

}  // namespace
}  // namespace nk::softmax

namespace ops {

class NkSoftmaxV2 : public OpDef {
public:
    explicit NkSoftmaxV2(const char* name) : OpDef(name) {
        nk::softmax::DefineMember<nk::softmax::kSoftmaxOp>(*this, {{ge::DT_FLOAT16, ge::DT_FLOAT}});
        Attr("half_to_float").AttrType(OPTIONAL).Bool(false);
    }
};
OP_ADD(NkSoftmaxV2);

class NkLogSoftmaxV2 : public OpDef {
public:
    explicit NkLogSoftmaxV2(const char* name) : OpDef(name) {
        nk::softmax::DefineMember<nk::softmax::kLogSoftmaxOp>(*this);
    }
};
OP_ADD(NkLogSoftmaxV2);

class NkSoftmaxGrad : public OpDef {
public:
    explicit NkSoftmaxGrad(const char* name) : OpDef(name) {
        nk::softmax::DefineMember<nk::softmax::kSoftmaxGradOp>(*this);
    }
};
OP_ADD(NkSoftmaxGrad);

class NkLogSoftmaxGrad : public OpDef {
public:
    explicit NkLogSoftmaxGrad(const char* name) : OpDef(name) {
        nk::softmax::DefineMember<nk::softmax::kLogSoftmaxGradOp>(*this);
    }
};
OP_ADD(NkLogSoftmaxGrad);

class NkConfusionSoftmaxGrad : public OpDef {
public:
    explicit NkConfusionSoftmaxGrad(const char* name) : OpDef(name) {
        nk::softmax::DefineMember<nk::softmax::kConfusionGradOp>(*this);
    }
};
OP_ADD(NkConfusionSoftmaxGrad);

}  // namespace ops
