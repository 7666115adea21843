// What each instruction set provides: passes over a tile of rows. Everything else is compiled once.
#pragma once

#include "lookahead.h"
#include "normkit_cpu.h"

namespace normkit {

constexpr int kDtypeCount = 3;
constexpr int64_t kMostTileRows = 64;

// A `float*` below is a buffer. Passes read and write it in whole steps, so it is padded to a multiple of
// this.
constexpr int64_t kBufferStep = 32;

// Evenly spaced rows of one tensor; `data` is null if the tensor is absent.
struct Rows {
    char* data;
    int64_t pitchBytes;
    int32_t dtype;
    bool streamed;  // Stores bypass the cache. Each row then starts and ends at a cache line's edge.
};

struct Extent {
    int64_t rows, width;
    Lookahead* lookahead;
};

// x_hat = (x - pivot) * rstd + remainder. A float32 mean alone is too coarse for a row far from zero.
struct Normaliser {
    float pivot, rstd, remainder;
};

// total = x + gate * y. It is written to `copy` too, unless that is absent.
struct ResidualPass {
    Rows x, y, total, copy;
    const float* gate;
};

// gradY = gate * grad, and sum += grad * y. Either result may be absent.
struct ResidualGradPass {
    Rows grad, y, gradY;
    const float* gate;
    float* sum;
};

// Finds each row's Normaliser, and writes those of the statistics that are present.
struct MeasurePass {
    Rows x, mean, rstd, variance;
    double epsilon;
    Normaliser* normalisers;
};

// out = x_hat * multiplier + addend, where the addend may be null.
struct NormalisePass {
    Rows x, out;
    const Normaliser* normalisers;
    const float* multiplier;
    const float* addend;
};

// The gradient of both passes above; without `mean` the norm is RMS. gradX = the norm's gradient + gradTotal.
// It is also written, as float32, to `unrounded`. dy and dy * x_hat are added to the two sums.
// gradTotal and each result may be absent.
struct NormGradPass {
    Rows dy, x, mean, rstd, gradTotal, gradX, unrounded;
    const float* multiplier;
    float* sumDy;
    float* sumDyXHat;
};

// Each row is a head. Its first `turned` channels are rotated, and the others copied. The tables are float32.
struct RotatePass {
    Rows from, to, cos, sin;
    int64_t turned;
    bool interleaved;
    int64_t secondHalf;  // For half-split pairs, the tables' column that serves channel turned / 2.
};

template <class Arguments>
using Pass = void (*)(const Arguments&, const Extent&);

struct KernelTable {
    Pass<ResidualPass> residual[kDtypeCount][kDtypeCount];          // By the dtypes of x and y.
    Pass<ResidualGradPass> residualGrad[kDtypeCount][kDtypeCount];  // Of grad and y.
    Pass<MeasurePass> measureLayer[kDtypeCount];
    Pass<MeasurePass> measureRms[kDtypeCount];
    Pass<NormalisePass> normalise[kDtypeCount][kDtypeCount];  // Of x and out.
    Pass<NormGradPass> normGrad[kDtypeCount][kDtypeCount];    // Of x and dy.
    Pass<RotatePass> rotate[kDtypeCount][kDtypeCount];        // Of from and to.
    Pass<RotatePass> rotateGrad[kDtypeCount][kDtypeCount];

    // These three work on one row. to = offset + from, and the buffer's padding becomes zero.
    void (*widen[kDtypeCount])(const char* from, float offset, float* to, const Extent&);
    void (*narrow[kDtypeCount])(const float* from, const Rows& to, const Extent&);
    // to = a * b + c, where a or c may be null and `to` may be any of the three.
    void (*multiplyAdd)(const float* a, const float* b, const float* c, float* to, const Extent&);

    bool canStream;
};

extern const KernelTable kBaselineKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kNeonKernels;

}  // namespace normkit
