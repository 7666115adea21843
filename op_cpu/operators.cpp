#include "operators.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "schedule.h"
#include "steps/gating.h"
#include "steps/norm.h"
#include "steps/residual.h"
#include "steps/rotation.h"

namespace normkit {
namespace {

// Turns the tensors of a call into operands. The first `rowAxes` axes of x pick a row.
class Binder {
public:
    Binder(Context& context, const NkCpuTensor& x, int rowAxes)
        : context_(context),
          x_(x),
          shape_{rowAxes, x.sizes,
                 std::accumulate(x.sizes + rowAxes, x.sizes + x.rank, int64_t{1}, std::multiplies<>())} {}

    [[nodiscard]] const RowShape& Shape() const { return shape_; }

    // For a tensor of x's rank.
    Operand operator()(const NkCpuTensor& tensor) const { return AsRows(context_, tensor, shape_.axes); }

    // For a tensor that is one row.
    [[nodiscard]] Operand Row(const NkCpuTensor& tensor) const { return AsRows(context_, tensor, 0); }

    // For AdaLayerNorm's scale and shift, which may lack x's last axis but one.
    [[nodiscard]] Operand OverTokens(NkCpuTensor tensor) const {
        if (tensor.data != nullptr && tensor.rank < x_.rank) {
            const int last = tensor.rank++;
            tensor.sizes[last] = std::exchange(tensor.sizes[last - 1], 1);
            tensor.strides[last] = tensor.strides[last - 1];
        }
        return (*this)(tensor);
    }

    // For LayerNorm's gamma and beta, which have x's last axes, and repeat along the others.
    [[nodiscard]] Operand Trailing(const NkCpuTensor& tensor) const {
        NkCpuTensor expanded = x_;
        expanded.data = tensor.data;
        expanded.dtype = tensor.dtype;
        for (int axis = 0, own = tensor.rank - x_.rank; axis < x_.rank; ++axis, ++own) {
            expanded.strides[axis] = own < 0 ? 0 : tensor.strides[own];
        }
        return (*this)(expanded);
    }

    [[nodiscard]] Table TableOf(NkCpuTensor tensor, int64_t turned, bool interleaved) const {
        const int last = tensor.rank - 1;
        int64_t pairStride = interleaved && tensor.sizes[last] < turned ? 1 : 0;
        if (pairStride == 1 && tensor.strides[last] == 2) {  // Such as one part of a complex table.
            pairStride = std::exchange(tensor.strides[last], 1);
            tensor.sizes[last] = turned - 1;
        }
        const Operand operand = AsRows(context_, tensor, last);
        return {operand, shape_.axes < last ? operand.strideBytes[shape_.axes] : 0, pairStride};
    }

    [[nodiscard]] Rotation RotationBy(const NkCpuTensor& cos, const NkCpuTensor& sin, double rotaryDim,
                                      bool interleaved, bool gradient) const {
        const int64_t headWidth = x_.sizes[x_.rank - 1];
        const int64_t turned = rotaryDim < 0 ? headWidth : static_cast<int64_t>(rotaryDim);
        return {TableOf(cos, turned, interleaved),
                TableOf(sin, turned, interleaved),
                {},
                headWidth,
                turned,
                interleaved,
                gradient};
    }

private:
    Context& context_;
    const NkCpuTensor& x_;
    RowShape shape_;
};

// Whether the axes that share one operand's rows include all that share the other's.
bool Nested(const Operand& a, const Operand& b) {
    bool onlyA = false;
    bool onlyB = false;
    for (int axis = 0; axis < kMostRowAxes; ++axis) {
        onlyA = onlyA || (a.strideBytes[axis] == 0 && b.strideBytes[axis] != 0);
        onlyB = onlyB || (b.strideBytes[axis] == 0 && a.strideBytes[axis] != 0);
    }
    return !(onlyA && onlyB);
}

// One walk can sum only gradients whose shared axes are nested, as every model's are. Others, such as those
// of a scale for each sample and a shift for each position, take another walk rather than a workspace.
void RunNormGrad(Context& context, const RowShape& shape, const Operand& dy, NormGrad norm,
                 ResidualGrad residual) {
    const Operand laterGate =
        Nested(residual.gradGate, norm.gradScale) && Nested(residual.gradGate, norm.gradShift)
            ? Operand{}
            : std::exchange(residual.gradGate, {});
    const Operand laterShift =
        Nested(norm.gradShift, norm.gradScale) ? Operand{} : std::exchange(norm.gradShift, {});
    if (residual.gradY || residual.gradGate) {
        RunRows(context, shape, dy, norm, residual);
    } else if (norm.gradX || norm.NeedsSumDy() || norm.NeedsSumDyXHat()) {
        RunRows(context, shape, dy, norm);
    }
    if (laterGate || laterShift) {
        norm.gradX = norm.gradScale = norm.gradWeight = norm.gradBias = residual.gradY = {};
        norm.gradShift = laterShift;
        residual.gradGate = laterGate;
        RunNormGrad(context, shape, dy, norm, residual);
    }
}

// LayerNorm's gamma is the steps' scale, since it may differ between rows.
template <class Tensors, class Attributes>
void RunLayerNorm(Context& context, const Tensors& tensors, const Attributes& attributes,
                  Operand Norm::* spread, const NkCpuTensor& spreadTensor) {
    const Binder bind(context, tensors.x, WrappedAxis(attributes.begin_norm_axis, tensors.x));
    const Affine affine{{}, {}, bind.Trailing(tensors.gamma), 0};
    Norm norm{affine, bind.Trailing(tensors.beta), bind(tensors.mean), {}, {}, attributes.epsilon};
    norm.*spread = bind(spreadTensor);
    RunRows(context, bind.Shape(), bind(tensors.x), norm, Store{bind(tensors.y)});
}

// The gradient of a gamma or beta. One that repeats along the row is first summed as if it did not.
class ParameterGrad {
public:
    ParameterGrad(Context& context, const Binder& bind, const NkCpuTensor& tensor, bool repeats)
        : context_(context), folded_(repeats ? bind.Row(tensor) : Operand{}) {
        const int64_t width = bind.Shape().width;
        if (folded_) {
            sum_ = {reinterpret_cast<char*>(context.Allocate<float>(width + kBufferStep)), kNkFloat32, width};
        } else if (!repeats) {
            sum_ = bind.Trailing(tensor);
        }
    }

    [[nodiscard]] const Operand& Sum() const { return sum_; }

    void Finish() const {
        if (!folded_) {
            return;
        }
        auto* values = reinterpret_cast<float*>(sum_.data);
        for (int64_t column = 0; column < folded_.columns; ++column) {
            double total = 0;
            for (int64_t repeat = column; repeat < sum_.columns; repeat += folded_.columns) {
                total += values[repeat];
            }
            values[column] = static_cast<float>(total);
        }

        context_.Kernels().narrow[folded_.dtype](values, {folded_.data, 0, 0, folded_.dtype, false},
                                                 folded_.columns);
    }

private:
    Context& context_;
    Operand folded_, sum_;
};

template <class Tensors, class Attributes>
void RunLayerNormGrad(Context& context, const Tensors& tensors, const Attributes& attributes,
                      const NkCpuTensor& rstd) {
    const Binder bind(context, tensors.x, WrappedAxis(attributes.begin_norm_axis, tensors.x));
    const bool repeats = WrappedAxis(attributes.begin_params_axis, tensors.x) > bind.Shape().axes;
    const ParameterGrad ofGamma(context, bind, tensors.pd_gamma, repeats);
    const ParameterGrad ofBeta(context, bind, tensors.pd_beta, repeats);
    RunNormGrad(context, bind.Shape(), bind(tensors.dy),
                {{{}, {}, bind.Trailing(tensors.gamma), 0},
                 bind(tensors.x),
                 bind(tensors.mean),
                 bind(rstd),
                 {},
                 bind(tensors.pd_x),
                 ofGamma.Sum(),
                 ofBeta.Sum(),
                 {},
                 {}},
                {});
    ofGamma.Finish();
    ofBeta.Finish();
}

// Makes x and the gate the two halves of x's rows.
void SplitInHalves(NkCpuTensor& x, NkCpuTensor& gate, bool gateFirst) {
    if (x.data != nullptr) {
        const int last = x.rank - 1;
        x.sizes[last] /= 2;
        gate = x;
        (gateFirst ? x : gate).data =
            static_cast<char*>(x.data) + (x.sizes[last] * x.strides[last] * ElementBytes(x.dtype));
    }
}

bool IsDense(const NkCpuTensor& tensor) {
    int64_t stride = 1;
    for (int axis = tensor.rank - 1; tensor.data != nullptr && axis >= 0; --axis) {
        if (tensor.sizes[axis] != 1 && tensor.strides[axis] != stride) {
            return false;
        }
        stride *= tensor.sizes[axis];
    }
    return true;
}

// For element-wise steps on tensors of one shape. If all are dense, run() gets them as rows of a width that
// suits the walk, and then as one row of what is left.
template <class Run>
void InAnyRows(std::initializer_list<NkCpuTensor*> tensors, Run run) {
    if (!std::all_of(tensors.begin(), tensors.end(),
                     [](const NkCpuTensor* each) { return IsDense(*each); })) {
        run();
        return;
    }
    constexpr int64_t kWidth = 768;
    const int64_t count = ElementsOf(**tensors.begin());
    int64_t done = 0;
    for (const auto& [rows, width] : {std::pair{count / kWidth, kWidth}, {1, count % kWidth}}) {
        for (NkCpuTensor* each : tensors) {
            if (each->data != nullptr) {
                char* data = static_cast<char*>(each->data) + (done * ElementBytes(each->dtype));
                *each = {data, each->dtype, 2, {rows, width}, {width, 1}};
            }
        }
        done = rows * width;
        if (done > 0) {
            run();
        }
    }
}

}  // namespace

void RowNorm(Context& context, const RowNormTensors& tensors, const RowNormAttributes& attributes) {
    const Binder bind(context, tensors.x, tensors.x.rank - 1);
    const Residual residual{bind(tensors.y), bind(tensors.gate), bind(tensors.total)};
    const Affine affine{bind.Row(tensors.weight), bind.Row(tensors.bias), bind(tensors.scale),
                        attributes.scale_offset};
    const Norm norm{affine, bind(tensors.shift), bind(tensors.mean), bind(tensors.rstd),
                    {},     attributes.epsilon};
    const Store store{bind(tensors.out)};
    if (!store.out) {
        RunRows(context, bind.Shape(), bind(tensors.x), residual);
    } else if (!residual.y) {
        RunRows(context, bind.Shape(), bind(tensors.x), norm, store);
    } else {
        RunRows(context, bind.Shape(), bind(tensors.x), residual, norm, store);
    }
}

void RowNormGrad(Context& context, const RowNormGradTensors& tensors,
                 const RowNormGradAttributes& attributes) {
    const Binder bind(context, tensors.grad, tensors.grad.rank - 1);
    const Operand source = bind(tensors.grad);
    const ResidualGrad residual{bind(tensors.y), bind(tensors.gate), bind(tensors.pd_y),
                                bind(tensors.pd_gate)};
    if (tensors.x.data != nullptr) {
        const Affine affine{bind.Row(tensors.weight), bind.Row(tensors.bias), bind(tensors.scale),
                            attributes.scale_offset};
        RunNormGrad(context, bind.Shape(), source,
                    {affine, bind(tensors.x), bind(tensors.mean), bind(tensors.rstd),
                     bind(tensors.grad_total), bind(tensors.pd_x), bind(tensors.pd_scale),
                     bind(tensors.pd_shift), bind.Row(tensors.pd_weight), bind.Row(tensors.pd_bias)},
                    residual);
        return;
    }
    if (residual.gradY || residual.gradGate) {
        RunRows(context, bind.Shape(), source, residual);
    }
    if (tensors.pd_x.data != nullptr) {  // A copy, as the gradient of a branch with no gate is.
        RunRows(context, bind.Shape(), source, ResidualGrad{{}, {}, bind(tensors.pd_x), {}});
    }
}

void NormRope(Context& context, const NormRopeTensors& tensors, const NormRopeAttributes& attributes) {
    const Binder bind(context, tensors.x, tensors.x.rank - (attributes.across_heads != 0 ? 2 : 1));
    Rotation rotation =
        bind.RotationBy(tensors.cos, tensors.sin, attributes.rotary_dim, attributes.interleaved != 0, false);
    rotation.out = bind(tensors.out);
    if (tensors.rstd.data == nullptr) {
        RunRows(context, bind.Shape(), bind(tensors.x), rotation);
    } else {
        const Norm norm{{bind.Row(tensors.weight), bind.Row(tensors.bias), {}, 0},
                        {},
                        bind(tensors.mean),
                        bind(tensors.rstd),
                        {},
                        attributes.epsilon};
        RunRows(context, bind.Shape(), bind(tensors.x), norm, rotation);
    }
}

void NormRopeGrad(Context& context, const NormRopeGradTensors& tensors,
                  const NormRopeGradAttributes& attributes) {
    if (tensors.pd_x.data == nullptr && tensors.pd_weight.data == nullptr &&
        tensors.pd_bias.data == nullptr) {
        return;
    }
    const Binder bind(context, tensors.grad, tensors.grad.rank - (attributes.across_heads != 0 ? 2 : 1));
    Rotation rotation =
        bind.RotationBy(tensors.cos, tensors.sin, attributes.rotary_dim, attributes.interleaved != 0, true);
    if (tensors.x.data == nullptr) {
        rotation.out = bind(tensors.pd_x);
        RunRows(context, bind.Shape(), bind(tensors.grad), rotation);
    } else {
        const NormGrad norm{{bind.Row(tensors.weight), {}, {}, 0},
                            bind(tensors.x),
                            bind(tensors.mean),
                            bind(tensors.rstd),
                            {},
                            bind(tensors.pd_x),
                            {},
                            {},
                            bind.Row(tensors.pd_weight),
                            bind.Row(tensors.pd_bias)};
        RunRows(context, bind.Shape(), bind(tensors.grad), rotation, norm);
    }
}

void GatedNorm(Context& context, const GatedNormTensors& given, const GatedNormAttributes& attributes) {
    GatedNormTensors tensors = given;
    const auto activation = static_cast<Activation>(attributes.activation);
    if (tensors.rstd.data != nullptr) {
        const Binder bind(context, tensors.x, tensors.x.rank - 1);
        const Norm norm{
            {bind.Row(tensors.weight), {}, {}, 0}, {}, {}, bind(tensors.rstd), {}, attributes.epsilon};
        RunRows(context, bind.Shape(), bind(tensors.x), norm,
                Gating{bind(tensors.gate), bind(tensors.out), activation});
        return;
    }
    if (tensors.gate.data == nullptr) {
        SplitInHalves(tensors.x, tensors.gate, attributes.gate_first != 0);
    }
    InAnyRows({&tensors.x, &tensors.gate, &tensors.out}, [&] {
        const Binder bind(context, tensors.x, tensors.x.rank - 1);
        RunRows(context, bind.Shape(), bind(tensors.x),
                Gating{bind(tensors.gate), bind(tensors.out), activation});
    });
}

void GatedNormGrad(Context& context, const GatedNormGradTensors& given,
                   const GatedNormGradAttributes& attributes) {
    GatedNormGradTensors tensors = given;
    const auto activation = static_cast<Activation>(attributes.activation);
    if (tensors.rstd.data != nullptr) {
        const Binder bind(context, tensors.x, tensors.x.rank - 1);
        const GatingGrad gating{
            bind(tensors.x),       bind(tensors.gate), bind(tensors.rstd), bind.Row(tensors.weight), {},
            bind(tensors.pd_gate), activation};
        const NormGrad norm{
            {gating.weight, {}, {}, 0},  gating.x, {}, gating.rstd, {}, bind(tensors.pd_x), {}, {},
            bind.Row(tensors.pd_weight), {}};
        if (norm.gradX || norm.gradWeight) {
            RunRows(context, bind.Shape(), bind(tensors.grad), gating, norm);
        } else {
            RunRows(context, bind.Shape(), bind(tensors.grad), gating);
        }
        return;
    }
    if (tensors.gate.data == nullptr) {
        // The walk would see only the first half of this memory.
        AdviseHugePages(tensors.pd_x.data, tensors.pd_x.data == nullptr
                                               ? 0
                                               : ElementsOf(tensors.x) * ElementBytes(tensors.x.dtype));
        SplitInHalves(tensors.x, tensors.gate, attributes.gate_first != 0);
        SplitInHalves(tensors.pd_x, tensors.pd_gate, attributes.gate_first != 0);
    }
    InAnyRows({&tensors.grad, &tensors.x, &tensors.gate, &tensors.pd_x, &tensors.pd_gate}, [&] {
        const Binder bind(context, tensors.x, tensors.x.rank - 1);
        RunRows(context, bind.Shape(), bind(tensors.grad),
                GatingGrad{bind(tensors.x),
                           bind(tensors.gate),
                           {},
                           {},
                           bind(tensors.pd_x),
                           bind(tensors.pd_gate),
                           activation});
    });
}

void AdaLayerNorm(Context& context, const AdaLayerNormTensors& tensors,
                  const AdaLayerNormAttributes& attributes) {
    const Binder bind(context, tensors.x, tensors.x.rank - 1);
    const Affine affine{bind.Row(tensors.weight), bind.Row(tensors.bias), bind.OverTokens(tensors.scale),
                        attributes.scale_offset};
    RunRows(context, bind.Shape(), bind(tensors.x),
            Norm{affine,
                 bind.OverTokens(tensors.shift),
                 bind(tensors.mean),
                 bind(tensors.rstd),
                 {},
                 attributes.epsilon},
            Store{bind(tensors.out)});
}

void AdaLayerNormGrad(Context& context, const AdaLayerNormGradTensors& tensors,
                      const AdaLayerNormGradAttributes& attributes) {
    const Binder bind(context, tensors.x, tensors.x.rank - 1);
    const Affine affine{bind.Row(tensors.gamma), bind.Row(tensors.beta), bind.OverTokens(tensors.scale),
                        attributes.scale_offset};
    RunNormGrad(context, bind.Shape(), bind(tensors.dy),
                {affine,
                 bind(tensors.x),
                 bind(tensors.mean),
                 bind(tensors.rstd),
                 {},
                 bind(tensors.pd_x),
                 bind.OverTokens(tensors.pd_scale),
                 bind.OverTokens(tensors.pd_shift),
                 bind.Row(tensors.pd_gamma),
                 bind.Row(tensors.pd_beta)},
                {});
}

void LayerNorm(Context& context, const LayerNormTensors& tensors, const LayerNormAttributes& attributes) {
    RunLayerNorm(context, tensors, attributes, &Norm::variance, tensors.variance);
}

void LayerNormV3(Context& context, const LayerNormV3Tensors& tensors,
                 const LayerNormV3Attributes& attributes) {
    RunLayerNorm(context, tensors, attributes, &Norm::rstd, tensors.rstd);
}

void LayerNormGrad(Context& context, const LayerNormGradTensors& tensors,
                   const LayerNormGradAttributes& attributes) {
    const NkCpuTensor& variance = tensors.variance;
    const Operand variances = AsRows(context, variance, 0);
    NkCpuTensor rstd = variance;
    rstd.data = context.Allocate<float>(variances.columns);
    int64_t stride = 1;
    for (int axis = rstd.rank - 1; axis >= 0; --axis) {
        rstd.strides[axis] = std::exchange(stride, stride * rstd.sizes[axis]);
    }
    // A variance that has overflowed says nothing of rstd, and 0 would give a finite, wrong gradient.
    const auto* values = reinterpret_cast<const float*>(variances.data);
    std::transform(values, values + variances.columns, static_cast<float*>(rstd.data), [&](float value) {
        return std::isinf(value) ? NAN : static_cast<float>(1 / std::sqrt(value + attributes.epsilon));
    });
    RunLayerNormGrad(context, tensors, attributes, rstd);
}

void LayerNormGradV3(Context& context, const LayerNormGradV3Tensors& tensors,
                     const LayerNormGradV3Attributes& attributes) {
    RunLayerNormGrad(context, tensors, attributes, tensors.rstd);
}

}  // namespace normkit
