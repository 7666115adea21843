// From a vector instruction's mask, repeats and strides to the bytes of its operands, and the rules on them.
#pragma once

#include <array>
#include <cstdint>

#include "core.h"
#include "vector_cost.h"

namespace ascsim {

const char* NameOf(Op op);

// Which lanes of which repeats take part.
struct ActiveLanes {
    int64_t perRepeat = 0;  // the width of a repeat
    int64_t repeats = 0;
    int64_t lanes = 0;  // up to the last active one
    int64_t lastLanes = 0;
    bool hasHoles = false;
    std::array<uint64_t, 2> bits = {0, 0};
    bool isPacked = false;  // the count form, which has no strides

    static ActiveLanes Whole(int64_t repeats, int64_t lanes) { return {lanes, repeats, lanes, lanes}; }
};

// Sets the mask register as the call does, and reads it for elements of the given size.
ActiveLanes ApplyMask(Core& core, const Lanes& lanes, int64_t elementBytes);

bool Is950(const Core& core);

// Whether an instruction with these lanes does nothing. The 950 does not promise that, and so refuses it.
bool IsNoOp(const Core& core, const ActiveLanes& active);

// For calls that write a bit mask of their own, whatever the kernel passes.
void RequireNormalMode(const Core& core);

struct StrideLimits {
    int64_t block;
    int64_t repeat;
};

// Checks the operand's fields, alignment and bounds.
Footprint FootprintOf(Core& core, const Operand& operand, const ActiveLanes& active, StrideLimits limits,
                      const char* name);

enum class Overlap : uint8_t {
    kNever,
    kInPlace,       // each repeat may overwrite exactly what it read
    kWidening,      // and, with a warning, more than that, if no later repeat reads it
    kAccumulating,  // or may read what the one before wrote
};

// Returns whether a repeat reads an earlier one's result.
bool CheckOverlap(const Footprint& dst, const Footprint& source, Overlap allowed, const char* name);

// Orders and times an instruction whose operands have been checked.
void IssueVector(Core& core, Op op, const Footprint& dst, const Footprint* sources, size_t count);
void IssueVector(Core& core, const LocalAccess* accesses, size_t count, const VectorCost& cost);

// The taint of a value computed from a byte with this taint: never-written bytes gain the reader's name.
Taint Inherit(Core& core, Taint taint);

}  // namespace ascsim
