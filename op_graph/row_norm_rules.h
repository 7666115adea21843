// The descriptions of NkRowNorm and NkRowNormGrad. row_norm_proto.h says what they compute.
#pragma once

#include "backward.h"
#include "views.h"

namespace nk {

constexpr size_t kMaxRowAxes = 5;

// Whether `shared` has the rank of `full`, and on each axis but the last its size or 1.
inline bool SharesRows(const Dims& shared, const Dims& full) {
    if (!shared.RankKnown() || !full.RankKnown()) {
        return true;
    }
    bool fits = shared.size() == full.size();
    for (size_t axis = 0; fits && axis + 1 < full.size(); ++axis) {
        fits = shared[axis] == 1 || CanMatch(shared[axis], full[axis]);
    }
    return fits;
}

inline int64_t LastSize(const Dims& dims) {
    return dims.RankKnown() ? dims.back() : kUnknownSize;
}

// Checks whichever of the operands around the norm are present. `data` names the one that has every row.
inline void RequireRowOperands(const Call& call, std::string_view data,
                               std::initializer_list<std::string_view> shared) {
    const Dims& x = call.RequireRank(data, 1, kMaxRowAxes);
    call.RequireShape("y", x, data);
    for (const std::string_view name : shared) {
        if (call.Has(name)) {
            const Dims& dims = call.RequireRank(name, 1);
            const bool isGate = name == "gate";
            Require(SharesRows(dims, x) &&
                        (CanMatch(LastSize(dims), LastSize(x)) || (isGate && LastSize(dims) == 1)),
                    name, " must be ", x, " with 1 on any axis", isGate ? "" : " but the last", " to match ",
                    data, ", got ", dims);
        }
    }
    call.RequireShape("weight", WidthOf(x), data);
    call.RequireShape("bias", WidthOf(x), data);
}

// Checks what a gradient operator was given of the forward's norm, whose rows span the last `axes` axes.
inline void RequireSavedNorm(const Call& call, size_t axes) {
    const Dims& grad = call.Shape("grad");
    Require(call.Has("x") == call.Has("rstd"), "x and rstd must be given together");
    Require(call.Has("x") || !call.Has("mean"), "mean must be absent without x");
    call.RequireShape("x", grad, "grad");
    call.RequireShape("rstd", StatisticsOf(grad, axes), "grad");
    call.RequireShape("mean", StatisticsOf(grad, axes), "grad");
}

inline void RowNormShapes(Call& call) {
    RequireRowOperands(call, "x", {"gate", "scale", "shift"});
    const Dims& x = call.Shape("x");
    const std::string_view norm = call.String("norm");
    if (call.Has("y")) {
        call.SetShape("total", x);
    } else {
        call.RequireAbsent({"gate"}, "without y");
    }
    if (norm == "none") {
        Require(call.Has("y"), "y must be given when norm is \"none\"");
        call.RequireAbsent({"scale", "shift", "weight", "bias"}, "when norm is \"none\"");
        return;
    }
    call.SetShape("out", x);
    call.SetShape("mean", norm == "layer" ? StatisticsOf(x) : NoOutput());
    call.SetShape("rstd", StatisticsOf(x));
}

// The axes along which the rows of x share a row of the input.
inline std::vector<int64_t> SharedAxes(const Call& call, std::string_view input) {
    const Dims& sizes = call.Shape(input);
    std::vector<int64_t> axes;
    for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) {
        if (sizes[axis] == 1) {
            axes.push_back(static_cast<int64_t>(axis));
        }
    }
    return axes;
}

// As PyTorch's add does, this hands one tensor to several inputs, and asks the kernel for no mere copy.
inline void RowNormBackward(Backward& backward) {
    const Call& call = backward.forward;
    const bool yAsX = !call.Has("gate") && call["y"].dtype == call["x"].dtype;
    if (backward.Needs("gate")) {
        backward.PassInputs({"y"});
    }
    backward.PassInputs({"gate"});
    backward.PassDtype("y_dtype", "y");
    backward.Take("gate", "pd_gate");
    if (call.String("norm") == "none" || !backward.Came("out")) {
        backward.PassGradient("grad", "total");
        backward.HandOn("x", "total");
        return yAsX ? backward.HandOn("y", "total") : backward.Take("y", "pd_y");
    }
    backward.PassGradient("grad", "out");
    if (call.Has("y")) {
        backward.PassGradient("grad_total", "total");
        backward.PassOutput("x", "total");
    } else {
        backward.PassInputs({"x"});
    }
    backward.PassStatistics(1, call.String("norm") == "layer");
    backward.PassInputs({"scale", "weight", "bias"});
    backward.PassAttributes({"scale_offset"});
    backward.PassDtype("shift_dtype", "shift");
    backward.gradient.Set("shift_shared_axes", SharedAxes(call, "shift"));
    backward.Take("x", "pd_x");
    backward.Take("y", yAsX ? "pd_x" : "pd_y");
    backward.Take("scale", "pd_scale");
    backward.Take("weight", "pd_weight");
    backward.Take("bias", "pd_bias");
    const bool shiftAsOut =
        call.Shape("shift") == call.Shape("x") && call["shift"].dtype == call["out"].dtype;
    return shiftAsOut ? backward.HandOn("shift", "out") : backward.Take("shift", "pd_shift");
}

inline const Operator kRowNorm = Description("NkRowNorm")
                                     .Input("x", kAnyFloat)
                                     .OptionalInput("y", kAnyFloat)
                                     .OptionalInput("gate", kAnyFloat)
                                     .OptionalInput("scale", kAnyFloat)
                                     .OptionalInput("shift", kAnyFloat)
                                     .OptionalInput("weight", kAnyFloat)
                                     .OptionalInput("bias", kAnyFloat)
                                     .Output("out", ChosenBy("out_dtype", "x"))
                                     .Output("total", Like("x"))
                                     .Output("mean", kFloat32)
                                     .Output("rstd", kFloat32)
                                     .Epsilon("epsilon", 1e-5)
                                     .Choice("norm", {"layer", "rms", "none"})
                                     .Float("scale_offset", 1.0)
                                     .DtypeAttribute("out_dtype")
                                     .Views(HasDenseRows)
                                     .Shapes(RowNormShapes)
                                     .Gradient("NkRowNormGrad", RowNormBackward)
                                     .ListsMixesOf({"x", "out_dtype"});

// grad's shape with 1 on shift_shared_axes.
inline Dims ShiftShape(const Call& call) {
    Dims shift = call.Shape("grad");
    const std::vector<int64_t>& axes = call.Ints("shift_shared_axes");
    for (size_t index = 0; shift.RankKnown() && index < axes.size(); ++index) {
        Require(0 <= axes[index] && axes[index] < static_cast<int64_t>(shift.size()) - 1,
                "shift_shared_axes must count from 0 and leave out the last axis of grad ",
                call.Shape("grad"), ", got ", axes[index]);
        shift[static_cast<size_t>(axes[index])] = 1;
    }
    return shift;
}

inline void RowNormGradShapes(Call& call) {
    RequireRowOperands(call, "grad", {"gate", "scale"});
    RequireSavedNorm(call, 1);
    const Dims& grad = call.Shape("grad");
    const bool hasShift = call.Int("shift_dtype") != kNoDtype;
    const bool hasResidual = call.Int("y_dtype") != kNoDtype;
    const Dims shift = ShiftShape(call);
    call.RequireShape("grad_total", grad, "grad");
    if (!call.Has("x")) {
        call.RequireAbsent({"grad_total", "scale", "weight", "bias"}, "without x");
        Require(!hasShift, "shift_dtype must be -1 without x");
    }
    Require(!call.Has("y") || (call.Has("gate") && hasResidual), "y must be absent without gate and y_dtype");
    call.SetShape("pd_x", grad);
    call.SetShape("pd_y", hasResidual ? grad : NoOutput());
    call.SetShape("pd_gate", call.Has("y") ? call.Shape("gate") : NoOutput());
    call.SetShapeLike("pd_scale", "scale");
    call.SetShape("pd_shift", hasShift ? shift : NoOutput());
    call.SetShapeLike("pd_weight", "weight");
    call.SetShapeLike("pd_bias", "bias");
}

inline const Operator kRowNormGrad = Description("NkRowNormGrad")
                                         .Input("grad", kAnyFloat)
                                         .OptionalInput("grad_total", Like("x"))
                                         .OptionalInput("x", kAnyFloat)
                                         .OptionalInput("rstd", kFloat32)
                                         .OptionalInput("mean", kFloat32)
                                         .OptionalInput("y", ChosenBy("y_dtype"))
                                         .OptionalInput("gate", kAnyFloat)
                                         .OptionalInput("scale", kAnyFloat)
                                         .OptionalInput("weight", kAnyFloat)
                                         .OptionalInput("bias", kAnyFloat)
                                         .Output("pd_x", Like("x", "grad"))
                                         .OptionalOutput("pd_y", ChosenBy("y_dtype"))
                                         .OptionalOutput("pd_gate", Like("gate"))
                                         .OptionalOutput("pd_scale", Like("scale"))
                                         .OptionalOutput("pd_shift", ChosenBy("shift_dtype"))
                                         .OptionalOutput("pd_weight", Like("weight"))
                                         .OptionalOutput("pd_bias", Like("bias"))
                                         .Float("scale_offset", 1.0)
                                         .Ints("shift_shared_axes", {})
                                         .DtypeAttribute("shift_dtype")
                                         .DtypeAttribute("y_dtype")
                                         .OutputMask()
                                         .Views(HasDenseRows)
                                         .Shapes(RowNormGradShapes)
                                         .ListsMixesOf({"grad", "x"});

}  // namespace nk
