// TransDataTo5HD, in the form that takes arrays of tensors, for 16-bit and 32-bit types.
#pragma once

#include "vector.h"

namespace AscendC {

constexpr uint8_t NCHW_CONV_ADDR_LIST_SIZE = 16;

struct TransDataTo5HDParams {
    using Stride = ascsim::Field<uint16_t>;

    TransDataTo5HDParams() {}
    TransDataTo5HDParams(bool dstHigh, bool srcHigh, ascsim::Repeats repeats, Stride dstRep, Stride srcRep)
        : dstHighHalf(dstHigh),
          srcHighHalf(srcHigh),
          repeatTimes(repeats),
          dstRepStride(dstRep),
          srcRepStride(srcRep) {}

    bool dstHighHalf = false;  // these two matter to 8-bit types only
    bool srcHighHalf = false;
    ascsim::Repeats repeatTimes = 1;
    Stride dstRepStride = 0;
    Stride srcRepStride = 0;
};

template <typename T>
inline void TransDataTo5HD(const LocalTensor<T> (&dstList)[NCHW_CONV_ADDR_LIST_SIZE],
                           const LocalTensor<T> (&srcList)[NCHW_CONV_ADDR_LIST_SIZE],
                           const TransDataTo5HDParams& params, ascsim::Site site = ascsim::Site()) {
    static_assert(ascsim::kIsOneOf<T, half, float, int16_t, uint16_t, int32_t, uint32_t>,
                  "this instruction takes half, float and 16-bit or 32-bit integers");
    static_assert(sizeof(LocalTensor<T>) == sizeof(ascsim::LocalRef));
    ascsim::Transpose({&AscsimRef(dstList[0]), &AscsimRef(srcList[0]), sizeof(T), params.repeatTimes,
                       params.dstRepStride, params.srcRepStride},
                      site);
}

}  // namespace AscendC
