#include "tensor.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "errors.h"

namespace ascsim::host {
namespace {

uint8_t* GatherFrom(const aclTensor& tensor, size_t axis, const uint8_t* source, uint8_t* destination) {
    const size_t elementBytes = tensor.ElementBytes();
    const bool denseRow = axis + 1 == tensor.dims.size() && tensor.strides[axis] == 1;
    if (denseRow || axis == tensor.dims.size()) {
        const size_t bytes = (denseRow ? tensor.dims[axis] : 1) * elementBytes;
        std::memcpy(destination, source, bytes);
        return destination + bytes;
    }
    for (int64_t index = 0; index < tensor.dims[axis]; ++index) {
        destination =
            GatherFrom(tensor, axis + 1, source + index * tensor.strides[axis] * elementBytes, destination);
    }
    return destination;
}

// Those that CANN takes for ND. NDHWC is not among them.
bool IsPlainLayout(aclFormat format) {
    return format == ACL_FORMAT_ND || format == ACL_FORMAT_NCHW || format == ACL_FORMAT_NHWC ||
           format == ACL_FORMAT_NCDHW || format == ACL_FORMAT_NCL;
}

}  // namespace

std::string DtypeName(ge::DataType dtype) {
    static const std::map<ge::DataType, const char*> kNames = {
        {ge::DT_FLOAT, "float32"}, {ge::DT_FLOAT16, "float16"},    {ge::DT_BF16, "bfloat16"},
        {ge::DT_DOUBLE, "double"}, {ge::DT_INT8, "int8"},          {ge::DT_INT16, "int16"},
        {ge::DT_INT32, "int32"},   {ge::DT_INT64, "int64"},        {ge::DT_UINT8, "uint8"},
        {ge::DT_UINT16, "uint16"}, {ge::DT_UINT32, "uint32"},      {ge::DT_UINT64, "uint64"},
        {ge::DT_BOOL, "bool"},     {ge::DT_UNDEFINED, "undefined"}};
    const auto found = kNames.find(dtype);
    return found != kNames.end() ? found->second : "dtype " + std::to_string(dtype);
}

bool IsContiguous(const aclTensor& tensor) {
    int64_t expected = 1;
    for (size_t axis = tensor.dims.size(); axis-- > 0;) {
        if (tensor.dims[axis] != 1 && tensor.strides[axis] != expected) {
            return tensor.Elements() == 0;
        }
        expected *= tensor.dims[axis];
    }
    return true;
}

void CheckTensor(const aclTensor& tensor, const std::string& opType, const std::string& operand) {
    const auto name = [&] { return opType + ": " + operand; };
    if (ge::GetSizeByDataType(tensor.dtype) < 0) {
        throw Failure(kInvalidParameter, name() + " has the unknown " + DtypeName(tensor.dtype));
    }
    if (!IsPlainLayout(tensor.format)) {
        throw Failure(kInvalidParameter,
                      name() + " has the format " + std::to_string(tensor.format) + "; expected ND");
    }
    int64_t last = tensor.offset;
    int64_t bytes = ge::GetSizeByDataType(tensor.dtype);
    for (size_t axis = 0; axis < tensor.dims.size(); ++axis) {
        if (tensor.dims[axis] < 0 || tensor.strides[axis] < 0) {
            throw Failure(kInvalidParameter, name() + " has a negative size or stride");
        }
        const int64_t size = std::max<int64_t>(tensor.dims[axis], 1);
        int64_t reach = 0;
        if (__builtin_mul_overflow(bytes, size, &bytes) ||
            __builtin_mul_overflow(size - 1, tensor.strides[axis], &reach) ||
            __builtin_add_overflow(last, reach, &last)) {
            throw Failure(kInvalidParameter, name() + " is too large for 64-bit offsets");
        }
    }
    if (tensor.Elements() == 0) {
        return;
    }
    if (tensor.storage == nullptr) {
        throw Failure(kNullParameter, name() + " has elements but no address");
    }
    if (tensor.offset < 0 || last >= tensor.storageElements) {
        throw Failure(kInvalidParameter, name() + " reaches element " + std::to_string(last) +
                                             " of a storage of " + std::to_string(tensor.storageElements));
    }
}

void Gather(const aclTensor& tensor, const uint8_t* source, uint8_t* destination) {
    if (tensor.Elements() != 0) {
        GatherFrom(tensor, 0, source, destination);
    }
}

}  // namespace ascsim::host
