// Every number that the simulator knows of the hardware, and the switches that a user may turn.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "launch.h"

namespace ascsim {

constexpr int64_t kBlockBytes = 32;
constexpr int64_t kBlocksPerRepeat = 8;
constexpr int64_t kRepeatBytes = kBlockBytes * kBlocksPerRepeat;
constexpr int64_t kMostUnifiedBufferBytes = 248 * int64_t{1024};  // of any chip
constexpr int64_t kBankGroups = 16;                               // likewise
constexpr int kEventIds = 8;
constexpr uint8_t kPoison = 0xFF;  // a NaN in every floating type

constexpr int64_t RoundUpToBlock(int64_t bytes) {
    return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

// Name, value, source. The sources are spelt out in docs/cycle-model.md.
// clang-format off
#define ASCSIM_CONSTANTS(X) \
    X(launch_ns,                      500, "ADD: task time minus core time on one core") \
    X(argument_read_ns,                60, "fitted: for each core; all read the tiling data from one address, and are served in turn") \
    X(code_fetch_cycles,               14, "fitted: for each scalar cycle of code that a core runs for the first time") \
    X(hbm_scale,                        1, "multiplies the chip's memory bandwidth") \
    X(l2_gb_per_s,                   5200, "COPY") \
    X(l2_usable_share,               0.72, "fitted: what a stream fills of L2 before it evicts") \
    X(write_back_cost,                1.4, "fitted: memory turns round between reads and writes") \
    X(unaligned_burst_ns,              23, "fitted: a burst that starts or ends inside a block, in either direction") \
    X(core_rate_share,               0.35, "KPP: one core reads 68 to 77 GiB/s of its peak of 220 GB/s") \
    X(read_latency_ns,                160, "ADD: one core, total time") \
    X(read_queueing_ns,               2.3, "fitted: more latency for each core of the launch") \
    X(l2_read_latency_ns,             115, "PTO") \
    X(write_latency_ns,                40, "ADD: one core, copy-out time") \
    X(copy_interval_cycles,            20, "COPY: one 128 B burst per instruction") \
    X(request_128_overhead,          1.09, "COPY: 64 bursts of 128 B per instruction") \
    X(request_256_overhead,          1.03, "assumed: the same cost per request") \
    X(vector_start_cycles,             14, "ARC: the part of a fixed cost that the next instruction cannot overlap") \
    X(vector_fixed_cycles,             22, "ADD: 5 more than the latency in ARC, as are the next two") \
    X(function_fixed_cycles,           30, "ARC: Div, Exp, Ln, Sqrt, BlockReduceSum") \
    X(whole_sum_fixed_cycles,          37, "ARC") \
    X(vector_repeat_cycles,             1, "THEORY, ARC") \
    X(function_repeat_cycles,           2, "THEORY, ARC: Div, Exp, Ln, Sqrt") \
    X(divide_colliding_cycles,          4, "ARC: both sources in one bank group") \
    X(multiply_add_repeat_cycles,       2, "THEORY") \
    X(multiply_add_colliding_cycles,    6, "KPP; assumed to be the case of three operands in one bank group") \
    X(whole_reduce_repeat_cycles,       7, "THEORY, ARC") \
    X(transpose_repeat_cycles,          2, "THEORY") \
    X(gather_elements_per_cycle,        5, "THEORY") \
    X(gather_mask_repeat_cycles,        2, "THEORY") \
    X(address_list_cycles,             64, "assumed: two scalar cycles for each address of a TransDataTo5HD") \
    X(basic_block_cycles,               7, "fitted: the instructions of a block, and its branch") \
    X(issue_cycles,                     6, "ADD: 26 to 61 scalar cycles for 4 instructions and 8 flags") \
    X(sync_issue_cycles,                2, "ADD: the same") \
    X(scalar_access_cycles,            11, "ADD: 34 cycles for two reads and a write") \
    X(queue_call_cycles,               11, "fitted: besides its flags") \
    X(run_ahead_instructions,          16, "fitted: a call's mask settings take places in the queue too") \
    X(flag_cycles,                     10, "assumed") \
    X(scalar_flag_cycles,              30, "assumed: each leg of a vector, scalar, vector round trip") \
    X(sync_all_ns,                   1000, "assumed")
// clang-format on

struct Settings {
#define ASCSIM_FIELD(name, value, source) double name = value;
    ASCSIM_CONSTANTS(ASCSIM_FIELD)
#undef ASCSIM_FIELD

    bool autoSync = false;         // add the syncs that CANN's compiler adds by default
    bool keepGoing = false;        // record alarms instead of failing at the first
    bool fuseMultiplyAdd = false;  // one rounding instead of two; CANN does not say which
    bool timedAlone = false;       // L2 starts empty, where in a step it is full of earlier kernels' writes
    bool timingOnly = false;       // compute and move no data, and so check nothing that depends on it
    bool record = false;
    bool trace = false;
    bool callers = false;  // tell a line's costs apart by its callers
    bool listSyncs = false;
    std::string logs;           // the names, between spaces, under which launches are recorded
    std::string droppedSync;    // the name of a sync that is to order nothing
    bool dropOutright = false;  // and, if it is a flag, not to be set or waited for at all

    // `reads` counts GET_TILING_DATA. A kernel that has none still reads its arguments.
    double LaunchNs(uint32_t cores, int reads = 1) const {
        return launch_ns + argument_read_ns * cores * std::max(reads, 1);
    }
    // The mutation run looks for hazards even where it computes no values.
    bool ChecksOrder() const { return !timingOnly || !droppedSync.empty(); }
};

// Reads "name=value,name=value". Throws std::invalid_argument for an unknown name or a bad value.
Settings ParseSettings(const std::string& text);

}  // namespace ascsim
