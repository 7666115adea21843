// What stands behind aclnn's opaque handles.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "aclnn/acl_meta.h"
#include "ascsim/export.h"
#include "graph/types.h"

struct aclTensor {
    std::vector<int64_t> dims;
    std::vector<int64_t> strides;  // in elements
    ge::DataType dtype;
    aclFormat format;
    int64_t offset;  // in elements
    int64_t storageElements;
    uint8_t* storage;
    uint32_t (*usableCores)();  // null for a tensor on no device, which no core limit concerns

    int64_t Elements() const {
        int64_t elements = 1;
        for (const int64_t dim : dims) {
            elements *= dim;
        }
        return elements;
    }
    uint64_t ElementBytes() const { return ge::GetSizeByDataType(dtype); }
    uint64_t Bytes() const { return Elements() * ElementBytes(); }
    uint8_t* Data() const { return storage == nullptr ? nullptr : storage + offset * ElementBytes(); }
};

struct aclIntArray {
    std::vector<int64_t> values;
};
struct aclFloatArray {
    std::vector<float> values;
};
struct aclBoolArray {
    std::vector<bool> values;
};

namespace ascsim::host {

// Only libnnopbase defines this. The handles that libascsim makes are of CPU tensors.
__attribute__((weak, visibility("hidden"))) uint32_t UsableCores();

// CANN's spelling in op info files: "float32", "bfloat16".
std::string DtypeName(ge::DataType dtype);

bool IsContiguous(const aclTensor& tensor);

// Throws unless the tensor has a plain layout, a known dtype, and elements that all lie within its storage.
void CheckTensor(const aclTensor& tensor, const std::string& opType, const std::string& operand);

// Writes the elements, of which the first is at `source`, in row-major order.
void Gather(const aclTensor& tensor, const uint8_t* source, uint8_t* destination);

}  // namespace ascsim::host
