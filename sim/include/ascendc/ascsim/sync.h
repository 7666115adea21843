// Flags and barriers, between pipes and between cores.
#pragma once

#include "types.h"

namespace AscendC {

template <HardEvent event>
inline void SetFlag(int32_t eventID, ascsim::Site site = ascsim::Site()) {
    ascsim::SetFlag(ascsim::EventOf(event), eventID, site);
}

template <HardEvent event>
inline void WaitFlag(int32_t eventID, ascsim::Site site = ascsim::Site()) {
    ascsim::WaitFlag(ascsim::EventOf(event), eventID, site);
}

template <pipe_t pipe>
inline void PipeBarrier(ascsim::Site site = ascsim::Site()) {
    static_assert(pipe != PIPE_S, "PipeBarrier<PIPE_S> is a hardware error: the scalar pipe orders itself");
    ascsim::PipeBarrier(static_cast<ascsim::Pipe>(pipe), site);
}

template <bool isAIVOnly = true>
inline void SyncAll(ascsim::Site site = ascsim::Site()) {
    static_assert(isAIVOnly, "SyncAll<false> waits for cube cores, which a vector kernel does not start");
    ascsim::SyncAll(site);
}

template <uint8_t modeId, pipe_t pipe>
inline void CrossCoreSetFlag(uint16_t flagId, ascsim::Site site = ascsim::Site()) {
    static_assert(modeId == 0, "the simulator models only mode 0, among all vector cores");
    static_assert(pipe != PIPE_S && pipe != PIPE_ALL,
                  "CrossCoreSetFlag takes PIPE_V, PIPE_MTE2 or PIPE_MTE3");
    ascsim::CrossCoreSet(static_cast<ascsim::Pipe>(pipe), flagId, site);
}

template <uint8_t modeId = 0, pipe_t pipe = PIPE_S>
inline void CrossCoreWaitFlag(uint16_t flagId, ascsim::Site site = ascsim::Site()) {
    ascsim::CrossCoreWait(flagId, site);
}

}  // namespace AscendC
