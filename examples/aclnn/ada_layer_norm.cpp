// Calls NkAdaLayerNorm through the aclnn API, with no PyTorch. docs/deploy.md says how to build it.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "acl/acl.h"
#include "aclnn_nk_ada_layer_norm.h"

namespace {

void Check(int status, const char* call) {
    if (status != 0) {
        const char* reason = aclGetRecentErrMsg();
        std::fprintf(stderr, "%s failed with %d: %s\n", call, status, reason != nullptr ? reason : "");
        std::exit(1);
    }
}
#define CHECK(call) Check(call, #call)

// A contiguous float32 tensor on the device.
class DeviceTensor {
public:
    DeviceTensor(const std::vector<int64_t>& shape, const std::vector<float>& values)
        : count_(values.size()) {
        CHECK(aclrtMalloc(&memory_, Bytes(), ACL_MEM_MALLOC_HUGE_FIRST));
        CHECK(aclrtMemcpy(memory_, Bytes(), values.data(), Bytes(), ACL_MEMCPY_HOST_TO_DEVICE));
        std::vector<int64_t> strides(shape.size(), 1);
        for (size_t axis = shape.size() - 1; axis > 0; --axis) {
            strides[axis - 1] = strides[axis] * shape[axis];
        }
        tensor_ = aclCreateTensor(shape.data(), shape.size(), ACL_FLOAT, strides.data(), 0, ACL_FORMAT_ND,
                                  shape.data(), shape.size(), memory_);
    }
    DeviceTensor(const DeviceTensor&) = delete;
    DeviceTensor& operator=(const DeviceTensor&) = delete;
    ~DeviceTensor() {
        aclDestroyTensor(tensor_);
        aclrtFree(memory_);
    }

    aclTensor* Get() const { return tensor_; }
    std::vector<float> Read() const {
        std::vector<float> values(count_);
        CHECK(aclrtMemcpy(values.data(), Bytes(), memory_, Bytes(), ACL_MEMCPY_DEVICE_TO_HOST));
        return values;
    }

private:
    size_t Bytes() const { return count_ * sizeof(float); }

    size_t count_;
    void* memory_ = nullptr;
    aclTensor* tensor_ = nullptr;
};

std::vector<float> Normalise(aclrtStream stream) {
    const DeviceTensor x({1, 1, 4}, {1, 2, 3, 4});
    const DeviceTensor scale({1, 4}, {0, 0, 1, 1});
    const DeviceTensor shift({1, 4}, {10, 10, 10, 10});
    const DeviceTensor out({1, 1, 4}, {0, 0, 0, 0});
    const DeviceTensor mean({1, 1, 1}, {0});
    const DeviceTensor rstd({1, 1, 1}, {0});

    // Phase one checks the arguments and plans the launch. There is no weight or bias, and out has x's dtype.
    char norm[] = "layer";
    uint64_t workspaceSize = 0;
    aclOpExecutor* executor = nullptr;
    CHECK(aclnnNkAdaLayerNormGetWorkspaceSize(x.Get(), scale.Get(), shift.Get(), nullptr, nullptr, 1e-6, norm,
                                              1.0, -1, out.Get(), mean.Get(), rstd.Get(), &workspaceSize,
                                              &executor));
    void* workspace = nullptr;
    if (workspaceSize > 0) {
        CHECK(aclrtMalloc(&workspace, workspaceSize, ACL_MEM_MALLOC_HUGE_FIRST));
    }
    CHECK(aclnnNkAdaLayerNorm(workspace, workspaceSize, executor, stream));
    CHECK(aclrtSynchronizeStream(stream));
    if (workspace != nullptr) {
        CHECK(aclrtFree(workspace));
    }
    return out.Read();
}

}  // namespace

int main() {
    aclrtStream stream = nullptr;
    CHECK(aclInit(nullptr));
    CHECK(aclrtSetDevice(0));
    CHECK(aclrtCreateStream(&stream));
    const std::vector<float> out = Normalise(stream);
    CHECK(aclrtDestroyStream(stream));
    CHECK(aclrtResetDevice(0));
    CHECK(aclFinalize());

    const float expected[] = {8.6584F, 9.5528F, 10.8944F, 12.6833F};
    bool right = true;
    for (size_t column = 0; column < out.size(); ++column) {
        std::printf("%.4f ", out[column]);
        right = right && std::fabs(out[column] - expected[column]) < 1e-3F;
    }
    std::puts(right ? "as expected" : "WRONG");
    return right ? 0 : 1;
}
