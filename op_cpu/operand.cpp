#include "operand.h"

#include <algorithm>

namespace normkit {
namespace {

// Copies by squares, so that a transposed tensor's cache lines are used up while they are at hand.
template <class T>
void Gather(const Context& context, const NkCpuTensor& tensor, int64_t count, T* to) {
    constexpr int64_t kSide = 32;
    const int last = tensor.rank - 1;
    const int64_t width = tensor.sizes[last];
    const int64_t stride = tensor.strides[last];
    const int64_t rows = count / width;
    const int64_t parts = context.PartsFor(rows, width);
    context.ForEachPart(parts, [&](int64_t part) {
        const int64_t end = rows * (part + 1) / parts;
        for (int64_t first = rows * part / parts; first < end; first += kSide) {
            const int64_t height = std::min(kSide, end - first);
            const T* from[kSide];
            for (int64_t row = 0; row < height; ++row) {
                from[row] = static_cast<const T*>(tensor.data) + OffsetOf(tensor, last, first + row);
            }
            for (int64_t left = 0; left < width; left += kSide) {
                for (int64_t row = 0; row < height; ++row) {
                    for (int64_t column = left; column < std::min(left + kSide, width); ++column) {
                        to[((first + row) * width) + column] = from[row][column * stride];
                    }
                }
            }
        }
    });
}

}  // namespace

NkCpuTensor DenseCopy(Context& context, NkCpuTensor tensor, int rowAxes) {
    NkCpuTensor copy = tensor;
    int64_t count = 1;
    for (int axis = tensor.rank - 1; axis >= 0; --axis) {
        if (axis < rowAxes && tensor.strides[axis] == 0) {
            tensor.sizes[axis] = 1;
        } else {
            copy.strides[axis] = count;
            count *= tensor.sizes[axis];
        }
    }
    copy.data = context.Allocate<char>(count * ElementBytes(tensor.dtype));
    if (tensor.dtype == kNkFloat32) {
        Gather(context, tensor, count, static_cast<uint32_t*>(copy.data));
    } else {
        Gather(context, tensor, count, static_cast<uint16_t*>(copy.data));
    }
    return copy;
}

Operand AsRows(Context& context, const NkCpuTensor& tensor, int rowAxes) {
    if (tensor.data == nullptr) {
        return {};
    }
    Operand operand{static_cast<char*>(tensor.data), tensor.dtype, 1};
    for (int axis = tensor.rank - 1; axis >= rowAxes; --axis) {
        if (tensor.sizes[axis] != 1 && tensor.strides[axis] != operand.columns) {
            return AsRows(context, DenseCopy(context, tensor, rowAxes), rowAxes);
        }
        operand.columns *= tensor.sizes[axis];
    }
    for (int axis = 0; axis < rowAxes; ++axis) {
        operand.strideBytes[axis] =
            tensor.sizes[axis] == 1 ? 0 : tensor.strides[axis] * ElementBytes(tensor.dtype);
    }
    return operand;
}

}  // namespace normkit
