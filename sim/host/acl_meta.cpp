// The handles that an aclnn call takes.
#include "tensor.h"

namespace {

template <class Handle>
aclnnStatus Destroy(const Handle* handle) {
    delete handle;
    return 0;
}

template <class Array, class Element>
Array* CreateArray(const Element* values, uint64_t size) {
    return values == nullptr && size != 0 ? nullptr : new Array{std::vector<Element>(values, values + size)};
}

// Sizes are checked by the call that uses the tensor, which can say what is wrong with them.
int64_t SaturatingProduct(int64_t first, int64_t second) {
    int64_t product = 0;
    return __builtin_mul_overflow(first, second, &product) ? INT64_MAX : product;
}

}  // namespace

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t* stride, int64_t offset, aclFormat format,
                           const int64_t* storageDims, uint64_t storageDimsNum, void* tensorData) {
    if ((viewDims == nullptr && viewDimsNum != 0) || (storageDims == nullptr && storageDimsNum != 0)) {
        return nullptr;
    }
    auto* tensor = new aclTensor{{viewDims, viewDims + viewDimsNum},
                                 std::vector<int64_t>(viewDimsNum),
                                 static_cast<ge::DataType>(dataType),
                                 format,
                                 offset,
                                 1,
                                 static_cast<uint8_t*>(tensorData),
                                 ascsim::host::UsableCores};
    int64_t denseStride = 1;
    for (uint64_t axis = viewDimsNum; axis-- > 0;) {
        tensor->strides[axis] = stride != nullptr ? stride[axis] : denseStride;
        denseStride = SaturatingProduct(denseStride, viewDims[axis]);
    }
    for (uint64_t axis = 0; axis < storageDimsNum; ++axis) {
        tensor->storageElements = SaturatingProduct(tensor->storageElements, storageDims[axis]);
    }
    return tensor;
}

aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size) {
    return CreateArray<aclIntArray>(value, size);
}
aclFloatArray* aclCreateFloatArray(const float* value, uint64_t size) {
    return CreateArray<aclFloatArray>(value, size);
}
aclBoolArray* aclCreateBoolArray(const bool* value, uint64_t size) {
    return CreateArray<aclBoolArray>(value, size);
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) {
    return Destroy(tensor);
}
aclnnStatus aclDestroyIntArray(const aclIntArray* array) {
    return Destroy(array);
}
aclnnStatus aclDestroyFloatArray(const aclFloatArray* array) {
    return Destroy(array);
}
aclnnStatus aclDestroyBoolArray(const aclBoolArray* array) {
    return Destroy(array);
}
