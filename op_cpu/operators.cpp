#include "operators.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "schedule.h"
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

int WrappedAxis(double axis, const NkCpuTensor& x) {
    return (static_cast<int>(axis) + x.rank) % x.rank;
}

// LayerNorm's gamma is the steps' scale, since it may differ between rows.
void RunLayerNorm(Context& context, const NkCpuTensor* tensors, const double* attributes,
                  Operand Norm::* spread) {
    const auto& [x, gamma, beta, y, mean, spreadTensor] = Unpack<6>(tensors);
    const Binder bind(context, x, WrappedAxis(attributes[0], x));
    Norm norm{{{}, {}, bind.Trailing(gamma), 0}, bind.Trailing(beta), bind(mean), {}, {}, attributes[2]};
    norm.*spread = bind(spreadTensor);
    RunRows(context, bind.Shape(), bind(x), norm, Store{bind(y)});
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

void RunLayerNormGrad(Context& context, const NkCpuTensor* tensors, const double* attributes,
                      const NkCpuTensor& rstd) {
    const auto& [dy, x, spread, mean, gamma, gradX, gradGamma, gradBeta] = Unpack<8>(tensors);
    const Binder bind(context, x, WrappedAxis(attributes[0], x));
    const bool repeats = WrappedAxis(attributes[1], x) > bind.Shape().axes;
    const ParameterGrad ofGamma(context, bind, gradGamma, repeats);
    const ParameterGrad ofBeta(context, bind, gradBeta, repeats);
    RunNormGrad(context, bind.Shape(), bind(dy),
                {{{}, {}, bind.Trailing(gamma), 0},
                 bind(x),
                 bind(mean),
                 bind(rstd),
                 {},
                 bind(gradX),
                 ofGamma.Sum(),
                 ofBeta.Sum(),
                 {},
                 {}},
                {});
    ofGamma.Finish();
    ofBeta.Finish();
}

}  // namespace

void RowNorm(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    const auto& [x, y, gate, scale, shift, weight, bias, out, total, mean, rstd] = Unpack<11>(tensors);
    const double epsilon = attributes[0];
    const double scaleOffset = attributes[2];
    const Binder bind(context, x, x.rank - 1);
    const Residual residual{bind(y), bind(gate), bind(total)};
    const Affine affine{bind.Row(weight), bind.Row(bias), bind(scale), scaleOffset};
    const Norm norm{affine, bind(shift), bind(mean), bind(rstd), {}, epsilon};
    const Store store{bind(out)};
    if (!store.out) {
        RunRows(context, bind.Shape(), bind(x), residual);
    } else if (!residual.y) {
        RunRows(context, bind.Shape(), bind(x), norm, store);
    } else {
        RunRows(context, bind.Shape(), bind(x), residual, norm, store);
    }
}

void RowNormGrad(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    const auto& [grad, gradTotal, x, rstd, mean, y, gate, scale, weight, bias] = Unpack<10>(tensors);
    const auto& [gradX, gradY, gradGate, gradScale, gradShift, gradWeight, gradBias] =
        Unpack<7>(tensors + 10);
    const double scaleOffset = attributes[0];
    const Binder bind(context, grad, grad.rank - 1);
    const Operand source = bind(grad);
    const ResidualGrad residual{bind(y), bind(gate), bind(gradY), bind(gradGate)};
    if (x.data != nullptr) {
        const Affine affine{bind.Row(weight), bind.Row(bias), bind(scale), scaleOffset};
        RunNormGrad(context, bind.Shape(), source,
                    {affine, bind(x), bind(mean), bind(rstd), bind(gradTotal), bind(gradX), bind(gradScale),
                     bind(gradShift), bind.Row(gradWeight), bind.Row(gradBias)},
                    residual);
        return;
    }
    if (residual.gradY || residual.gradGate) {
        RunRows(context, bind.Shape(), source, residual);
    }
    if (gradX.data != nullptr) {  // A copy, as the gradient of a branch with no gate is.
        RunRows(context, bind.Shape(), source, ResidualGrad{{}, {}, bind(gradX), {}});
    }
}

void NormRope(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    const auto& [x, cos, sin, weight, bias, out, mean, rstd] = Unpack<8>(tensors);
    const double epsilon = attributes[0];
    const bool interleaved = attributes[2] != 0;
    const double rotaryDim = attributes[3];
    const bool acrossHeads = attributes[4] != 0;
    const Binder bind(context, x, x.rank - (acrossHeads ? 2 : 1));
    Rotation rotation = bind.RotationBy(cos, sin, rotaryDim, interleaved, false);
    rotation.out = bind(out);
    if (rstd.data == nullptr) {
        RunRows(context, bind.Shape(), bind(x), rotation);
    } else {
        const Norm norm{{bind.Row(weight), bind.Row(bias), {}, 0}, {}, bind(mean), bind(rstd), {}, epsilon};
        RunRows(context, bind.Shape(), bind(x), norm, rotation);
    }
}

void NormRopeGrad(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    const auto& [grad, cos, sin, x, rstd, mean, weight, gradX, gradWeight, gradBias] = Unpack<10>(tensors);
    const bool interleaved = attributes[0] != 0;
    const double rotaryDim = attributes[1];
    const bool acrossHeads = attributes[2] != 0;
    if (gradX.data == nullptr && gradWeight.data == nullptr && gradBias.data == nullptr) {
        return;
    }
    const Binder bind(context, grad, grad.rank - (acrossHeads ? 2 : 1));
    Rotation rotation = bind.RotationBy(cos, sin, rotaryDim, interleaved, true);
    if (x.data == nullptr) {
        rotation.out = bind(gradX);
        RunRows(context, bind.Shape(), bind(grad), rotation);
    } else {
        const NormGrad norm{
            {bind.Row(weight), {}, {}, 0}, bind(x),           bind(mean), bind(rstd), {}, bind(gradX), {}, {},
            bind.Row(gradWeight),          bind.Row(gradBias)};
        RunRows(context, bind.Shape(), bind(grad), rotation, norm);
    }
}

void AdaLayerNorm(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    const auto& [x, scale, shift, weight, bias, out, mean, rstd] = Unpack<8>(tensors);
    const double epsilon = attributes[0];
    const double scaleOffset = attributes[2];
    const Binder bind(context, x, x.rank - 1);
    const Affine affine{bind.Row(weight), bind.Row(bias), bind.OverTokens(scale), scaleOffset};
    RunRows(context, bind.Shape(), bind(x),
            Norm{affine, bind.OverTokens(shift), bind(mean), bind(rstd), {}, epsilon}, Store{bind(out)});
}

void AdaLayerNormGrad(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    const auto& [dy, x, rstd, mean, scale, gamma, beta] = Unpack<7>(tensors);
    const auto& [gradX, gradScale, gradShift, gradGamma, gradBeta] = Unpack<5>(tensors + 7);
    const double scaleOffset = attributes[0];
    const Binder bind(context, x, x.rank - 1);
    const Affine affine{bind.Row(gamma), bind.Row(beta), bind.OverTokens(scale), scaleOffset};
    RunNormGrad(context, bind.Shape(), bind(dy),
                {affine,
                 bind(x),
                 bind(mean),
                 bind(rstd),
                 {},
                 bind(gradX),
                 bind.OverTokens(gradScale),
                 bind.OverTokens(gradShift),
                 bind.Row(gradGamma),
                 bind.Row(gradBeta)},
                {});
}

void LayerNorm(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    RunLayerNorm(context, tensors, attributes, &Norm::variance);
}

void LayerNormV3(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    RunLayerNorm(context, tensors, attributes, &Norm::rstd);
}

void LayerNormGrad(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    const NkCpuTensor& variance = tensors[2];
    const double epsilon = attributes[2];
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
        return std::isinf(value) ? NAN : static_cast<float>(1 / std::sqrt(value + epsilon));
    });
    RunLayerNormGrad(context, tensors, attributes, rstd);
}

void LayerNormGradV3(Context& context, const NkCpuTensor* tensors, const double* attributes) {
    RunLayerNormGrad(context, tensors, attributes, tensors[2]);
}

}  // namespace normkit
