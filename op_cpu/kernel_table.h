// What each instruction set provides: passes over a tile of rows. Everything else is compiled once.
#pragma once

#include "normkit_cpu.h"

namespace normkit {

constexpr int kDtypeCount = 3;
constexpr int64_t kLineBytes = 64;
constexpr int64_t kMostTileRows = 64;
constexpr int64_t kRowGroup = 4;  // Passes are fastest on a multiple of this many rows.

// A `float*` below is a buffer. Passes read and write it in whole steps, so it is padded to a multiple of
// this.
constexpr int64_t kBufferStep = 32;

constexpr int64_t kEvenOddColumns = 16;

// Evenly spaced rows of one tensor; `data` is null if the tensor is absent.
struct Rows {
    char* data;
    int64_t pitchBytes;
    int64_t aheadBytes;  // How far on the rows of a later tile lie.
    int32_t dtype;
    bool streamed;  // Stores bypass the cache. Each row then starts and ends at a cache line's edge.
};

struct Extent {
    int64_t rows, width;
};

// x_hat = (x - pivot) * rstd + remainder. The pivot is 0 unless the row lies far from zero.
struct Normalisers {
    float pivot[kMostTileRows], rstd[kMostTileRows], remainder[kMostTileRows];
};

// x_hat * multiplier + addend, which the pass that stores it works out on the way. The addend may be null.
struct NormalisedRows {
    Rows x;
    const Normalisers* normalisers;
    const float* multiplier;
    const float* addend;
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

// Finds the rows' Normalisers, and writes those of the statistics that are present.
struct MeasurePass {
    Rows x, mean, rstd, variance;
    double epsilon;
    Normalisers* normalisers;
};

struct StorePass {
    NormalisedRows from;
    Rows to;
};

// The gradient of NormalisedRows; without `mean` the norm is RMS. gradX = the norm's gradient + gradTotal.
// It is also written, as float32, to `unrounded`. dy and dy * x_hat are added to the two sums.
// gradTotal and each result may be absent. If dy is scratch, `source` is what it was made from.
struct NormGradPass {
    Rows dy, source, x, mean, rstd, gradTotal, gradX, unrounded;
    const float* multiplier;
    float* sumDy;
    float* sumDyXHat;
};

// cos or sin, as float32.
struct TableRows {
    Rows rows;
    int64_t headPitchBytes;
};

// A row is a run of heads. The first `turned` channels of each are rotated, and the others passed on.
template <class From>
struct RotatePass {
    From from;
    Rows to;
    TableRows cos, sin;
    int64_t headWidth, turned;
    bool interleaved;
    int64_t secondHalf;  // For half-split pairs, the tables' column that serves channel turned / 2.
};

// In the order of the operators' choices.
enum class Activation : uint8_t { kSilu, kGeluTanh, kSigmoid };

// gelu_tanh(gate) = gate * sigmoid(gate * (kGeluLinear + kGeluCubic * gate^2))
constexpr double kGeluLinear = 1.5957691216057308;
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

struct ActivationEntry {
    float value, slope;
};

// A 16-bit gate's activation is looked up by its bits. Float32 has no table.
struct GateRows {
    Rows rows;
    Activation activation;
    const ActivationEntry* table;
};

// to = from * activation(gate).
template <class From>
struct GatePass {
    From from;
    GateRows gate;
    Rows to;
};

// gated = dy * activation(gate), and gradGate = dy * x * the activation's slope. Either may be absent. After
// a norm, x stands for x * rstd * weight, and `gated` is float32.
struct GateGradPass {
    GateRows gate;
    Rows dy, x, rstd, gated, gradGate;
    const float* weight;
};

// With d = (logits - maximum) / temperature: total = sum(exp(d)), and moment = sum(d * exp(d)).
struct LogitSums {
    float maximum, total, moment;
};

// A stretch of one token's logits.
struct LogitSlice {
    Rows logits;
    int64_t width;
    float inverseTemperature;
};

// grad = exp(d) * (slope * d + offset), and `atTarget` more in the column `target`, if the slice has it.
struct LogitGradPass {
    LogitSlice slice;
    Rows grad;
    float maximum, slope, offset, atTarget;
    int64_t target;
};

// `values` are the logits, or for a gradient the forward's result. `out` has their dtype, or is float32 for a
// float16 softmax.
struct SoftmaxPass {
    Rows values, grad, out;
    bool logarithmic;
};
constexpr int64_t kMostSoftmaxColumns = 1024;  // Of a pass down the columns, which takes any number of rows.

template <class Arguments>
using Pass = void (*)(const Arguments&, Extent);

struct KernelTable {
    Pass<ResidualPass> residual[kDtypeCount][kDtypeCount];          // By the dtypes of x and y.
    Pass<ResidualGradPass> residualGrad[kDtypeCount][kDtypeCount];  // Of grad and y.
    Pass<MeasurePass> measureLayer[kDtypeCount];
    Pass<MeasurePass> measureRms[kDtypeCount];
    Pass<StorePass> store[kDtypeCount][kDtypeCount];        // Of x and out.
    Pass<NormGradPass> normGrad[kDtypeCount][kDtypeCount];  // Of x and dy.
    Pass<NormGradPass> rmsGrad[kDtypeCount][2];  // Faster without mean and sumDy. dy is float32, or like x.
    Pass<RotatePass<Rows>> rotate[kDtypeCount];
    Pass<RotatePass<NormalisedRows>> rotateNormalised[kDtypeCount];
    Pass<RotatePass<Rows>> rotateGrad[kDtypeCount];
    Pass<RotatePass<Rows>> rotateGradToFloat[kDtypeCount];
    Pass<GatePass<Rows>> gate[kDtypeCount];
    Pass<GatePass<NormalisedRows>> gateNormalised[kDtypeCount];
    Pass<GateGradPass> gateGrad[kDtypeCount][2];  // By the dtype of x, and by whether there was a norm.

    // By the dtype, and by whether it is the gradient.
    Pass<SoftmaxPass> softmaxAlongRows[kDtypeCount][2];
    Pass<SoftmaxPass> softmaxDownColumns[kDtypeCount][2];

    // By the dtype, and by whether the entropy is wanted.
    LogitSums (*sumLogits[kDtypeCount][2])(const LogitSlice&);
    void (*logitGrad[kDtypeCount][2])(const LogitGradPass&);
    float (*readOne[kDtypeCount])(const Rows& row, int64_t column);

    // These three work on one row. to = offset + from, and the buffer's padding becomes zero.
    void (*widen[kDtypeCount])(const Rows& from, float offset, float* to, int64_t width);
    void (*narrow[kDtypeCount])(const float* from, const Rows& to, int64_t width);
    // to = a * b + c, where a or c may be null and `to` may be any of the three.
    void (*multiplyAdd)(const float* a, const float* b, const float* c, float* to, int64_t width);

    bool canStream;

    // Faster passes, or null, for a walk whose rows are all bfloat16 and are cut only at multiples of
    // kEvenOddColumns. In their buffers and scratch rows, each such run has its even columns first.
    const KernelTable* evenOdd;
};

// Whether the processor has AVX-512 BF16.
extern const bool kRoundsToBfloat16 __attribute__((visibility("hidden")));

extern const KernelTable kBaselineKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kNeonKernels;

}  // namespace normkit
