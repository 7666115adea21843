// Tiling data of the softmax family.
//
// A tensor is seen as [slabs][axis][inner]: `axis` is the reduced one, and a slab is all that shares the
// indices before it.
#ifndef NK_SOFTMAX_SOFTMAX_TILING_H
#define NK_SOFTMAX_SOFTMAX_TILING_H

#include "../common/tiling_types.h"

// TILING_KEY_IS takes only literals and macros.
#define NK_KEY_WHOLE_AXIS 0
#define NK_KEY_SLICED_AXIS 1

namespace nk {

// How a tile lies in the Unified Buffer.
//
// Vector instructions and copies are poor at short or odd rows, so the last two layouts copy long runs.
enum class AxisLayout : uint8_t {
    kRows,       // inner is 1: [slabs][axis], reduced along each row
    kColumns,    // [slabs][axis][columns of inner], reduced down each column
    kSlabLines,  // lines of other slabs, each transposed into a lane: [slabs of a line][axis][inner][lines]
    kDense,      // a slice of one slab as it lies in memory: [axis / abreast][abreast * inner]
};

constexpr uint32_t kTransposedLines = 16;  // that one TransDataTo5HD takes

// A length cut into `pieces` of at most `step`. Each is a multiple of `lines`, so that its lines are
// equally long, but for a last piece of what that leaves over.
struct Cut {
    int64_t length;
    int64_t pieces;
    uint32_t step;
    uint32_t lines;
};

// A unit is one piece of the slabs and one of the columns, with all of their axis. The pieces of the axis,
// its slices, are dealt out to `groups` shares, and each core takes a run of shares. The slices and the
// groups decide the order of the sums, so they are the same for any number of slabs.
struct SoftmaxPartition {
    int64_t runs;  // of slabs; more than one only where an input is broadcast
    Cut slabs;     // of one run
    Cut axis;
    Cut columns;
    int64_t shares;  // of all units
    uint32_t groups;
    uint32_t cores;
    uint32_t lines;    // 1 but in kSlabLines
    uint32_t abreast;  // 1 but in kDense
    bool sharesUnits;  // false if each core takes whole units
    AxisLayout layout;
};

// Of eight axes, one is reduced and one lies along the runs.
constexpr uint32_t kMaxRunAxes = 6;

struct RunAxis {
    int64_t size;
    int64_t stride;
};

// Where the elements of an input lie, if it is broadcast. A stride is 0 along an axis that repeats it.
struct Broadcasting {
    RunAxis runAxes[kMaxRunAxes];  // innermost first
    int64_t slabStride;
    uint32_t runAxisCount;
    bool spansAxis;  // false for one value a slab
    bool isBroadcast;
};

struct SoftmaxLayout {
    uint32_t values;
    uint32_t other;
    uint32_t temporary;
    uint32_t transposed;  // a tile of 16-bit elements
    uint32_t totals;      // sets of totals, one after another
    uint32_t spare;
    uint32_t resultLanes;  // of each array of totals, and of `spare`
    uint32_t tableLanes;   // of each array that a share leaves in the workspace
    uint32_t mergedLanes;  // of those, how many the work buffers hold for all shares of a unit
    uint32_t partialResults;
    uint32_t offsets;  // two arrays, for SideBySide
    RowScratch scratch;
    Staging valuesIn;
    Staging otherIn;
    Staging out;
    uint32_t totalBytes;
};

constexpr uint32_t kForwardTotalArrays = 2;   // the sum and the maximum
constexpr uint32_t kGradientTotalArrays = 1;  // the sum

// A sliced axis keeps up to three sets of totals: of all slices so far, of the last and of the recent ones.
// Slices are totalled this many at a time, so that rounding errors do not pile up along a long axis.
constexpr int64_t kRecentSlices = 16;

// `values` is x in a forward and the gradient in a backward; `other` is the forward's output.
struct SoftmaxTiling {
    SoftmaxPartition partition;
    SoftmaxLayout layout;
    Broadcasting values;
    Broadcasting other;
    ElementType inType;
    ElementType outType;
};

}  // namespace nk

#endif  // NK_SOFTMAX_SOFTMAX_TILING_H
