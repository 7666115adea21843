// NkSoftmaxV2, NkLogSoftmaxV2 and their gradients.
#include "operators.h"
#include "schedule.h"

namespace normkit {
namespace {

// The one step of a walk along the last axis. It gets the logits, or for a gradient the forward's result.
struct Softmax {
    Operand grad, out;
    bool logarithmic;

    void Declare(RowGrid& grid) {
        grid.Add(Use::kInput, {&grad});
        grid.Add(Use::kOutput, {&out});
    }

    class Worker {
    public:
        Worker(Part& part, const Softmax& step, bool /*last*/) : part_(part), step_(step) {}

        void Apply(const Tile& tile, const Rows& values) {
            part_.kernels.softmaxAlongRows[values.dtype][step_.grad ? 1 : 0](
                {values, tile.Of(step_.grad), tile.Of(step_.out), step_.logarithmic},
                part_.ExtentOf(tile.rows));
        }

    private:
        Part& part_;
        const Softmax& step_;
    };
};

// Each operand has the axis and all later ones as its columns. Threads share out blocks of the later ones.
void RunDownColumns(Context& context, const NkCpuTensor& x, int axis, const Operand& values,
                    const Softmax& step) {
    // A block of this many elements stays in L1 between its passes.
    constexpr int64_t kBlockElements = 4096;
    constexpr int64_t kLeastColumns = 256;
    const int64_t length = x.sizes[axis];
    const int64_t inner = values.columns / length;
    const int64_t width =
        std::clamp(RoundUp(kBlockElements / length, kBufferStep), kLeastColumns, kMostSoftmaxColumns);
    const int64_t blocks = RoundUp(inner, width) / width;
    const int64_t pieces = ElementsOf(x) / values.columns * blocks;
    AdviseHugePages(step.out.data, ElementsOf(x) * ElementBytes(step.out.dtype));
    const int64_t parts = context.PartsFor(pieces, length * std::clamp(inner, kBufferStep, width));
    context.ForEachPart(parts, [&](int64_t part) {
        for (int64_t piece = pieces * part / parts; piece < pieces * (part + 1) / parts; ++piece) {
            const int64_t first = piece % blocks * width;
            const auto blockOf = [&](const Operand& operand) {
                const int64_t bytes = ElementBytes(operand.dtype);
                int64_t offset = operand ? first * bytes : 0;
                for (int64_t outer = axis - 1, slab = piece / blocks; outer >= 0; slab /= x.sizes[outer--]) {
                    offset += slab % x.sizes[outer] * operand.strideBytes[outer];
                }
                const int64_t ahead = blocks > 1 ? width : values.columns;
                return Rows{operand.data + offset, operand ? inner * bytes : 0, ahead * bytes, operand.dtype,
                            false};
            };
            context.Kernels().softmaxDownColumns[values.dtype][step.grad ? 1 : 0](
                {blockOf(values), blockOf(step.grad), blockOf(step.out), step.logarithmic},
                {length, std::min(width, inner - first)});
        }
    });
}

void Run(Context& context, const NkCpuTensor& x, const NkCpuTensor& grad, const NkCpuTensor& out, int axis,
         bool logarithmic) {
    const Operand values = AsRows(context, x, axis);
    const Softmax step{AsRows(context, grad, axis), AsRows(context, out, axis), logarithmic};
    if (values.columns == x.sizes[axis]) {
        RunRows(context, {axis, x.sizes, values.columns}, values, step);
    } else {
        RunDownColumns(context, x, axis, values, step);
    }
}

// Between two tensors of [slabs, length, inner].
template <class T>
void Copy(const Context& context, const NkCpuTensor& from, const NkCpuTensor& to) {
    const int64_t slabs = from.sizes[0];
    const int64_t parts = context.PartsFor(slabs, from.sizes[1] * from.sizes[2]);
    context.ForEachPart(parts, [&](int64_t part) {
        const int64_t end = slabs * (part + 1) / parts;
        for (int64_t slab = slabs * part / parts; slab < end; ++slab) {
            for (int64_t column = 0; column < from.sizes[2]; ++column) {
                const T* source =
                    static_cast<const T*>(from.data) + (slab * from.strides[0]) + (column * from.strides[2]);
                T* target = static_cast<T*>(to.data) + (slab * to.strides[0]) + (column * to.strides[2]);
                for (int64_t row = 0; row < from.sizes[1]; ++row) {
                    target[row * to.strides[1]] = source[row * from.strides[1]];
                }
            }
        }
    });
}

// A tensor is [slabs, length, inner]. A few inner columns would leave most lanes idle, so it is then copied
// with a short axis first, or with a long one last. The order of the sums does not depend on the slabs.
void RunSoftmax(Context& context, const NkCpuTensor& x, const NkCpuTensor& grad, const NkCpuTensor& out,
                double givenAxis, bool logarithmic) {
    constexpr int64_t kFewColumns = 16;
    constexpr int64_t kLongAxis = 32;
    const int axis = WrappedAxis(givenAxis, x);
    const int64_t slabs = std::accumulate(x.sizes, x.sizes + axis, int64_t{1}, std::multiplies<>());
    const int64_t length = x.sizes[axis];
    const int64_t inner = ElementsOf(x) / slabs / length;
    if (inner == 1 || inner >= kFewColumns) {
        Run(context, x, grad, out, axis, logarithmic);
        return;
    }
    const bool axisLast = length >= kLongAxis;
    const int64_t lines = slabs * inner;
    const auto copy = [&](const NkCpuTensor& given, void* moved, bool back) {
        const NkCpuTensor dense{AsRows(context, given, 0).data,
                                given.dtype,
                                3,
                                {slabs, length, inner},
                                {length * inner, inner, 1}};
        const NkCpuTensor turned =
            axisLast ? NkCpuTensor{moved, given.dtype, 3, {slabs, length, inner}, {length * inner, 1, length}}
                     : NkCpuTensor{moved, given.dtype, 3, {slabs, length, inner}, {inner, lines, 1}};
        (given.dtype == kNkFloat32 ? Copy<uint32_t> : Copy<uint16_t>)(context, back ? turned : dense,
                                                                      back ? dense : turned);
    };
    const auto moved = [&](const NkCpuTensor& given, bool isInput) {
        void* data = given.data == nullptr
                         ? nullptr
                         : context.Allocate<char>(lines * length * ElementBytes(given.dtype));
        if (isInput && data != nullptr) {
            copy(given, data, false);
        }
        return axisLast ? NkCpuTensor{data, given.dtype, 2, {lines, length}, {length, 1}}
                        : NkCpuTensor{data, given.dtype, 2, {length, lines}, {lines, 1}};
    };
    const NkCpuTensor result = moved(out, false);
    Run(context, moved(x, true), moved(grad, true), result, axisLast ? 1 : 0, logarithmic);
    copy(out, result.data, true);
}

}  // namespace

void SoftmaxV2(Context& context, const SoftmaxV2Tensors& tensors, const SoftmaxV2Attributes& attributes) {
    RunSoftmax(context, tensors.x, {}, tensors.y, attributes.axes, false);
}

void LogSoftmaxV2(Context& context, const LogSoftmaxV2Tensors& tensors,
                  const LogSoftmaxV2Attributes& attributes) {
    RunSoftmax(context, tensors.logits, {}, tensors.logsoftmax, attributes.axes, true);
}

void SoftmaxGrad(Context& context, const SoftmaxGradTensors& tensors,
                 const SoftmaxGradAttributes& attributes) {
    RunSoftmax(context, tensors.softmax, tensors.grad_softmax, tensors.grad_x, attributes.axes, false);
}

void LogSoftmaxGrad(Context& context, const LogSoftmaxGradTensors& tensors,
                    const LogSoftmaxGradAttributes& attributes) {
    RunSoftmax(context, tensors.x, tensors.grad, tensors.y, attributes.axis, true);
}

}  // namespace normkit
