#include "vector_cost.h"

#include <algorithm>
#include <array>
#include <vector>

#include "chip.h"

namespace ascsim {
namespace {

struct Rate {
    double perRepeat;
    double fixed;
    double colliding = 0;  // for a repeat whose sources all meet in one bank group
};

Rate RateOf(const Settings& settings, Op op) {
    switch (op) {
        case Op::kDiv:
            return {settings.function_repeat_cycles, settings.function_fixed_cycles,
                    settings.divide_colliding_cycles};
        case Op::kExp:
        case Op::kLn:
        case Op::kSqrt:
            return {settings.function_repeat_cycles, settings.function_fixed_cycles};
        case Op::kBlockReduceSum:
            return {settings.vector_repeat_cycles, settings.function_fixed_cycles};
        case Op::kWholeReduceSum:
            return {settings.whole_reduce_repeat_cycles, settings.whole_sum_fixed_cycles};
        case Op::kWholeReduceMax:
        case Op::kWholeReduceMin:
            return {settings.whole_reduce_repeat_cycles, settings.vector_fixed_cycles};
        default:
            return {settings.vector_repeat_cycles, settings.vector_fixed_cycles};
    }
}

// The distinct blocks that one repeat reads, or writes.
class BankUse {
public:
    void Add(const Footprint& footprint, int64_t repeat) {
        const ChipInfo& chip = RunningCore().chip.model;
        const int64_t start = footprint.base + repeat * footprint.repeatStride;
        for (int64_t byte = 0; byte < footprint.BytesOf(repeat); byte += kBlockBytes) {
            const int64_t address = start + footprint.OffsetOf(byte);
            const int64_t block = address / kBlockBytes;
            const int64_t group = block % chip.bankGroups;
            int64_t* held = blocks_[group].data();
            if (std::find(held, held + counts_[group], block) == held + counts_[group]) {
                held[counts_[group]++] = block;
                deepest = std::max<int>(deepest, counts_[group]);
                banks |= uint64_t{1} << (address / chip.bankSpanBytes * chip.bankGroups + group);
            }
        }
    }

    int deepest = 0;  // the most blocks in one group
    uint64_t banks = 0;

private:
    std::array<uint8_t, kBankGroups> counts_ = {};
    std::array<std::array<int64_t, 3 * kBlocksPerRepeat>, kBankGroups> blocks_;
};

// All that the time of an instruction's repeats depends on.
struct Repeats {
    const ChipInfo* chip = nullptr;
    double perRepeat = 0;
    double collidingCycles = 0;
    Footprint dst;
    std::array<Footprint, 3> sources;  // an unused one has no bytes

    auto Key() const {
        return std::tuple_cat(std::tie(chip, perRepeat, collidingCycles), dst.Key(), sources[0].Key(),
                              sources[1].Key(), sources[2].Key());
    }

    double Cycles() const {
        // Any strides bring the groups round again after 16 repeats, so 16 samples, one of each phase and
        // spread over the instruction, stand for it all. The chip can hold a write back by one repeat, and
        // does if that avoids the banks being read.
        const int64_t sampled = std::min(dst.repeats, kBankGroups);
        const int64_t periods = dst.repeats / kBankGroups;
        double prompt = 0;
        double delayed = 0;
        for (int64_t sample = 0; sample < sampled; ++sample) {
            const int64_t repeat = sample + sample * periods / kBankGroups * kBankGroups;
            BankUse reads;
            BankUse writes;
            BankUse earlierWrites;
            for (size_t source = 0; source < sources.size(); ++source) {
                reads.Add(sources[source], repeat);
            }
            writes.Add(dst, repeat);
            if (repeat > 0 || periods > 0) {
                earlierWrites.Add(dst, repeat > 0 ? repeat - 1 : kBankGroups - 1);
            }
            double cycles = std::max({perRepeat, 1.0 * reads.deepest, 1.0 * writes.deepest});
            if (reads.deepest >= (sources[2].bytes > 0 ? 3 : 2)) {
                cycles = std::max(cycles, collidingCycles);
            }
            prompt += (reads.banks & writes.banks) != 0 ? std::max(cycles, 2.0) : cycles;
            delayed += (reads.banks & earlierWrites.banks) != 0 ? std::max(cycles, 2.0) : cycles;
        }
        return std::min(prompt, delayed) / static_cast<double>(sampled) * static_cast<double>(dst.repeats);
    }
};

// Kernels repeat a few instructions on every tile and core, and sampling the banks is slow.
double RememberedCycles(const Repeats& repeats) {
    constexpr size_t kEntries = 4093;
    static std::vector<std::pair<Repeats, double>> known(kEntries);
    auto hash = static_cast<uint64_t>(repeats.perRepeat);
    for (const int64_t part : {repeats.dst.base, repeats.dst.repeats, repeats.dst.lastBytes,
                               repeats.sources[0].base, repeats.sources[1].base}) {
        hash = hash * 1000003 + part;
    }
    auto& [held, cycles] = known[hash % kEntries];
    if (held.Key() != repeats.Key()) {
        held = repeats;
        cycles = repeats.Cycles();
    }
    return cycles;
}

}  // namespace

VectorCost CostOf(const Settings& settings, Op op, const Footprint& dst, const Footprint* sources,
                  size_t count) {
    Rate rate = RateOf(settings, op);
    const bool readsThree = count == 3 && sources[0].Key() != sources[1].Key() &&
                            sources[0].Key() != sources[2].Key() && sources[1].Key() != sources[2].Key();
    if (readsThree) {
        rate = {settings.multiply_add_repeat_cycles, rate.fixed, settings.multiply_add_colliding_cycles};
    }
    Repeats work{&RunningCore().chip.model, rate.perRepeat, rate.colliding, dst, {}};
    std::copy_n(sources, count, work.sources.begin());
    const double streaming = RememberedCycles(work);
    const auto repeats = static_cast<double>(dst.repeats);
    return {rate.fixed + streaming, rate.fixed, streaming - rate.perRepeat * repeats};
}

double LocalCopyCycles(const Settings& settings, int64_t bursts, int64_t bytes) {
    const int64_t repeats = bursts * ((bytes + kRepeatBytes - 1) / kRepeatBytes);
    return settings.vector_fixed_cycles + settings.vector_repeat_cycles * static_cast<double>(repeats);
}

}  // namespace ascsim
