// Per-channel vectors, laid out in the Unified Buffer so that they match a tile lane for lane.
//
// Giving each plane or row of the data its own aligned place would take one short copy for each, and global
// memory serves no request below 128 bytes. So the data stays packed, and the factors take its shape.
#ifndef NK_BATCH_NORM_CHANNEL_FACTORS_H
#define NK_BATCH_NORM_CHANNEL_FACTORS_H

#include "../common/tile_stream.h"
#include "batch_norm_tiling.h"

namespace nk {

struct ChannelVectorAddresses {
    GM_ADDR mean;
    GM_ADDR invstd;
    GM_ADDR weight;
    GM_ADDR meanDy;
    GM_ADDR meanDyXmu;
};

class ChannelFactors {
public:
    __aicore__ inline ChannelFactors(const ChannelVectorAddresses& at, ElementType type, GM_ADDR workspace,
                                     const FactorPlan& plan, const UnifiedBuffer& ub)
        : plan_(plan),
          vectors_{GlobalArray(at.mean, type), GlobalArray(at.meanDy, type), GlobalArray(at.meanDyXmu, type),
                   GlobalArray(at.weight, type), GlobalArray(at.invstd, type)},
          workspace_(workspace, ElementType::kFloat32),
          landing_(ub, plan.landing),
          perChannel_(ub.FloatsAt(plan.perChannel)),
          channelBlocks_(ub.FloatsAt(plan.channelBlocks)),
          factors_(ub.FloatsAt(plan.factors)) {}

    __aicore__ inline Floats Mean() const { return factors_[kMean * plan_.pitch]; }
    __aicore__ inline Floats MeanDy() const { return factors_[kMeanDy * plan_.pitch]; }
    // invstd^2 * mean_dy_xmu
    __aicore__ inline Floats Slope() const { return factors_[kSlope * plan_.pitch]; }
    // invstd * weight
    __aicore__ inline Floats Gain() const { return factors_[kGain * plan_.pitch]; }

    // `channels` is a run of the vectors. `scratch` has room for it.
    __aicore__ inline void Build(const Tile& channels, const Floats& scratch) {
        Load(channels, scratch);
        if (plan_.channelLanes > 1) {
            Spread();
        }
        if (plan_.packs) {
            PackRows();
        }
        for (uint32_t factor = 0; factor < kChannelFactors; ++factor) {
            RepeatRow(factors_[factor * plan_.pitch], plan_.periods, plan_.periodLanes);
        }
    }

private:
    // Also the order of vectors_, whose last is invstd.
    enum Factor : uint8_t { kMean, kMeanDy, kSlope, kGain };

    __aicore__ inline void Load(const Tile& channels, const Floats& invstd) {
        const uint32_t vectorBytes = plan_.landing.slotBytes / kChannelVectors;
        const Bytes empty = landing_.BeginFill();
        for (uint32_t index = 0; index < kChannelVectors; ++index) {
            vectors_[index].CopyIn(empty[index * vectorBytes], channels);
        }
        landing_.EndFill();

        const Bytes landed = landing_.BeginDrain();
        for (uint32_t index = 0; index < kChannelVectors; ++index) {
            vectors_[index].Widen(index < kChannelFactors ? perChannel_[index * plan_.channelPitch] : invstd,
                                  landed[index * vectorBytes], channels.columns);
        }
        landing_.EndDrain();

        const Floats slope = perChannel_[kSlope * plan_.channelPitch];
        Update<Op::kMul>(slope, invstd, channels.columns);
        Update<Op::kMul>(slope, invstd, channels.columns);
        Update<Op::kMul>(perChannel_[kGain * plan_.channelPitch], invstd, channels.columns);
    }

    // Gives each channel's value to all of its lanes. An instruction must start on a block, so it also
    // covers the last lanes of earlier channels; going backwards, those are put right afterwards. Eight
    // channels fill whole blocks, so one instruction serves the same channel of every group and factor.
    __aicore__ inline void Spread() const {
        const uint32_t groups = kChannelFactors * plan_.channelPitch / kBlockFloats;
        AscendC::Brcb(channelBlocks_, perChannel_, static_cast<uint8_t>(groups),
                      AscendC::BrcbRepeatParams(1, kBlockFloats));
        AscendC::PipeBarrier<PIPE_V>();
        const AscendC::CopyRepeatParams alongChannel(1, 0, kBlockFloats, 0);
        const AscendC::CopyRepeatParams acrossGroups(
            1, 0, static_cast<uint16_t>(plan_.groupPitch / kBlockFloats), kBlockFloats);
        for (uint32_t left = plan_.groupChannels; left > 0; --left) {
            const Floats value = channelBlocks_[(left - 1) * kBlockFloats];
            const uint32_t end = left * plan_.channelLanes;
            uint32_t lane = (end - plan_.channelLanes) / kBlockFloats * kBlockFloats;
            const uint32_t repeats = (end - lane) / kRepeatFloats;
            if (repeats > groups) {
                for (uint32_t group = 0; group < groups; ++group) {
                    AscendC::Copy(factors_[group * plan_.groupPitch + lane], value[group * kRepeatFloats],
                                  uint64_t{kRepeatFloats}, static_cast<uint8_t>(repeats), alongChannel);
                }
                lane += repeats * kRepeatFloats;
            }
            for (; lane < end; lane += kRepeatFloats) {
                AscendC::Copy(factors_[lane], value, uint64_t{Smaller(end - lane, kRepeatFloats)},
                              static_cast<uint8_t>(groups), acrossGroups);
            }
            AscendC::PipeBarrier<PIPE_V>();
        }
    }

    // Sets copies of a row end to end until they fill whole blocks. Only a copy to global memory can start
    // between blocks. Joined rows are one slice, so this runs once.
    __aicore__ inline void PackRows() const {
        const uint32_t period = plan_.periodLanes;
        const int64_t start = AscendC::GetBlockIdx() * kChannelFactors * plan_.pitch;
        Fence<HardEvent::V_MTE3>();
        for (uint32_t lane = 0; lane < period; lane += plan_.rowLanes) {
            workspace_.CopyOut(factors_, Tile{start + lane, plan_.pitch, kChannelFactors, plan_.rowLanes,
                                              plan_.spreadPitch});
        }
        Fence<HardEvent::MTE3_MTE2>();
        workspace_.CopyIn(factors_, Tile{start, plan_.pitch, kChannelFactors, period, plan_.pitch});
        Fence<HardEvent::MTE2_V>();
    }

    const FactorPlan& plan_;
    GlobalArray vectors_[kChannelVectors];
    GlobalArray workspace_;
    SlotRing<HardEvent::MTE2_V, HardEvent::V_MTE2> landing_;
    Floats perChannel_;  // factors_ itself where there is nothing to spread
    Floats channelBlocks_;
    Floats factors_;
};

}  // namespace nk

#endif  // NK_BATCH_NORM_CHANNEL_FACTORS_H
