// TPipe and the buffers and queues that it hands out. Their state lives in the simulated core.
#pragma once

#include "tensor.h"

namespace AscendC {

class TPipe;

template <TPosition src, TPosition dst, int32_t depth, auto mask = 0>
class TQueBind {
    static_assert(depth > 0, "the simulator does not model in-place queues (depth 0)");
    static_assert((src == TPosition::GM && dst == TPosition::VECIN) ||
                      (src == TPosition::VECOUT && dst == TPosition::GM) ||
                      (src == TPosition::VECIN && dst == TPosition::VECOUT),
                  "a queue is VECIN, VECOUT, or bound from VECIN to VECOUT; use a TBuf for VECCALC");

public:
    template <typename T>
    LocalTensor<T> AllocTensor(ascsim::Site site = ascsim::Site()) {
        return LocalTensor<T>(ascsim::AllocTensor(queue_, site));
    }

    template <typename T>
    bool EnQue(const LocalTensor<T>& tensor, ascsim::Site site = ascsim::Site()) {
        ascsim::EnQue(queue_, AscsimRef(tensor), site);
        return true;
    }

    template <typename T>
    LocalTensor<T> DeQue(ascsim::Site site = ascsim::Site()) {
        return LocalTensor<T>(ascsim::DeQue(queue_, site));
    }

    // CANN's returns a raw handle, which nothing here takes.
    void DeQue(ascsim::Site site = ascsim::Site()) { ascsim::DeQue(queue_, site); }

    template <typename T>
    void FreeTensor(LocalTensor<T>& tensor, ascsim::Site site = ascsim::Site()) {
        ascsim::FreeTensor(queue_, AscsimRef(tensor), site);
    }

private:
    friend class TPipe;

    static constexpr int32_t kDepth = depth;
    static constexpr HardEvent kFilled = src == TPosition::GM   ? HardEvent::MTE2_V
                                         : dst == TPosition::GM ? HardEvent::V_MTE3
                                                                : HardEvent::MTE2_MTE3;

    ascsim::QueueRef queue_;
};

template <TPosition pos, int32_t depth, auto mask = 0>
class TQue : public TQueBind<pos == TPosition::VECIN ? TPosition::GM : pos,
                             pos == TPosition::VECOUT ? TPosition::GM : pos, depth, mask> {};

template <TPosition pos = TPosition::LCM>
class TBuf {
public:
    template <typename T>
    LocalTensor<T> Get(ascsim::Site site = ascsim::Site()) {
        return LocalTensor<T>(ascsim::SliceScratch(whole_, 0, whole_.end - whole_.address, site));
    }

    template <typename T>
    LocalTensor<T> Get(ascsim::Field<uint32_t> len, ascsim::Site site = ascsim::Site()) {
        return GetWithOffset<T>(len, 0, site);
    }

    template <typename T>
    LocalTensor<T> GetWithOffset(ascsim::Field<uint32_t> size, ascsim::Field<uint32_t> bufOffset,
                                 ascsim::Site site = ascsim::Site()) {
        return LocalTensor<T>(ascsim::SliceScratch(whole_, bufOffset, size * int64_t{sizeof(T)}, site));
    }

private:
    friend class TPipe;

    ascsim::LocalRef whole_;
};

class TPipe {
public:
    TPipe(ascsim::Site site = ascsim::Site()) { ascsim::OpenPipe(this, site); }
    TPipe(const TPipe&) = delete;
    TPipe& operator=(const TPipe&) = default;  // a core has one pool, which every TPipe stands for
    ~TPipe() { Destroy(); }

    void Destroy() { ascsim::ClosePipe(this); }
    void Reset(ascsim::Site site = ascsim::Site()) { ascsim::ResetPipe(site); }

    template <class T>
    bool InitBuffer(T& que, ascsim::Field<uint8_t> num, ascsim::Field<uint32_t> len,
                    ascsim::Site site = ascsim::Site()) {
        que.queue_ = ascsim::InitQueue(ascsim::EventOf(T::kFilled), T::kDepth, num, len, site);
        return true;
    }

    template <TPosition pos>
    bool InitBuffer(TBuf<pos>& buf, ascsim::Field<uint32_t> len, ascsim::Site site = ascsim::Site()) {
        buf.whole_ = ascsim::InitScratch(len, site);
        return true;
    }

    template <HardEvent evt>
    TEventID AllocEventID(ascsim::Site site = ascsim::Site()) {
        return ascsim::FetchEventId(ascsim::EventOf(evt), true, site);
    }

    template <HardEvent evt>
    void ReleaseEventID(TEventID id, ascsim::Site site = ascsim::Site()) {
        ascsim::ReleaseEventId(ascsim::EventOf(evt), id, site);
    }

    template <HardEvent evt>
    TEventID FetchEventID(ascsim::Site site = ascsim::Site()) {
        return FetchEventID(evt, site);
    }

    TEventID FetchEventID(HardEvent evt, ascsim::Site site = ascsim::Site()) {
        return ascsim::FetchEventId(ascsim::EventOf(evt), false, site);
    }
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr(ascsim::Site site = ascsim::Site()) {
    return static_cast<AscendC::TPipe*>(ascsim::CurrentPipe(site));
}
