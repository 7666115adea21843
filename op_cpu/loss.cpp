// NkTokenLogProbs and its gradient. Threads share out slices of rows, so a few tokens keep them all busy.
// The slices depend on the vocabulary alone, and so do a token's bits.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "operand.h"
#include "operators.h"

namespace normkit {
namespace {

// A slice stays in L1 between the forward's two passes, and each lane's float32 sum has few terms.
constexpr int64_t kSliceWidth = 4096;

// One number of a tensor that has one for each token.
template <class T>
T TokenValue(const NkCpuTensor& tensor, int64_t row) {
    return tensor.data == nullptr ? 0
                                  : static_cast<const T*>(tensor.data)[OffsetOf(tensor, tensor.rank, row)];
}

struct Token {
    int64_t row, target;
};

// The tokens that count come first, so that each thread can take an equal share of both kinds.
class Tokens {
public:
    Tokens(Context& context, const NkCpuTensor& logits, const NkCpuTensor& targets, double temperature,
           double ignoreIndex)
        : classes(logits.sizes[targets.rank]),
          slices(RoundUp(classes, kSliceWidth) / kSliceWidth),
          inverseTemperature(1 / static_cast<float>(temperature)),
          logits_(logits.strides[targets.rank] == 1 ? logits : DenseCopy(context, logits, targets.rank)) {
        for (int axis = 0; axis < targets.rank; ++axis) {
            rows *= targets.sizes[axis];
        }
        sorted = context.Allocate<Token>(rows);
        int64_t firstIgnored = rows;
        for (int64_t row = 0; row < rows; ++row) {
            const int64_t target = targets.dtype == kNkInt64 ? TokenValue<int64_t>(targets, row)
                                                             : TokenValue<int32_t>(targets, row);
            sorted[static_cast<double>(target) == ignoreIndex ? --firstIgnored : counted++] = {row, target};
        }
    }

    // Calls body(index, first column) for each slice of the tokens [first, end) of `sorted`.
    template <class Body>
    void ForEachSlice(const Context& context, int64_t first, int64_t end, const Body& body) const {
        const int64_t pieces = (end - first) * slices;
        if (pieces == 0) {
            return;
        }
        const int64_t parts = context.PartsFor(pieces, std::clamp(classes, kLeastCost, kSliceWidth));
        context.ForEachPart(parts, [&](int64_t part) {
            const int64_t begin = pieces * part / parts;
            int64_t index = first + (begin / slices);
            int64_t column = begin % slices * kSliceWidth;
            for (int64_t left = (pieces * (part + 1) / parts) - begin; left > 0; --left) {
                body(index, column);
                column = column + kSliceWidth < classes ? column + kSliceWidth : 0;
                index += column == 0 ? 1 : 0;
            }
        });
    }

    [[nodiscard]] LogitSlice SliceOf(const Token& token, int64_t column) const {
        const int64_t offset = OffsetOf(logits_, logits_.rank - 1, token.row) + column;
        return {From(logits_, offset), std::min(kSliceWidth, classes - column), inverseTemperature};
    }

    static Rows From(const NkCpuTensor& tensor, int64_t offset) {
        const int64_t bytes = ElementBytes(tensor.dtype);
        return {static_cast<char*>(tensor.data) + (offset * bytes), 0, kSliceWidth * bytes, tensor.dtype,
                false};
    }

    // A token costs at least as much time as this many logits.
    static constexpr int64_t kLeastCost = 128;

    int64_t classes, slices;
    float inverseTemperature;
    int64_t rows = 1, counted = 0;
    Token* sorted;

private:
    NkCpuTensor logits_;
};

LogitSums Merged(const LogitSums* slices, int64_t count, float inverseTemperature) {
    if (count == 1) {
        return *slices;
    }
    float maximum = slices->maximum;
    for (int64_t slice = 1; slice < count; ++slice) {
        maximum = std::max(maximum, slices[slice].maximum);
    }
    double total = 0;
    double moment = 0;
    for (const LogitSums* slice = slices; slice != slices + count; ++slice) {
        const double gap = (double{slice->maximum} - maximum) * inverseTemperature;
        const double factor = std::exp(gap);
        total += factor * slice->total;
        moment += factor * (slice->moment + (gap * slice->total));
    }
    return {maximum, static_cast<float>(total), static_cast<float>(moment)};
}

void SetTokenValue(const NkCpuTensor& output, int64_t row, float value) {
    if (output.data != nullptr) {
        static_cast<float*>(output.data)[row] = value;
    }
}

}  // namespace

void TokenLogProbs(Context& context, const TokenLogProbsTensors& tensors,
                   const TokenLogProbsAttributes& attributes) {
    const NkCpuTensor& logits = tensors.logits;
    const Tokens tokens(context, logits, tensors.targets, attributes.temperature, attributes.ignore_index);
    const bool withEntropy = attributes.with_entropy != 0;

    auto* sums = context.Allocate<LogitSums>(tokens.counted * tokens.slices);
    auto* targetLogits = context.Allocate<float>(tokens.counted);
    tokens.ForEachSlice(context, 0, tokens.counted, [&](int64_t index, int64_t column) {
        const Token& token = tokens.sorted[index];
        const LogitSlice slice = tokens.SliceOf(token, column);
        const LogitSums found = context.Kernels().sumLogits[logits.dtype][withEntropy ? 1 : 0](slice);
        sums[(index * tokens.slices) + (column / kSliceWidth)] = found;
        if (token.target >= column && token.target < column + slice.width) {
            targetLogits[index] =
                context.Kernels().readOne[logits.dtype](slice.logits, token.target - column);
        }
    });

    const int64_t parts = context.PartsFor(tokens.rows, tokens.slices * Tokens::kLeastCost);
    context.ForEachPart(parts, [&](int64_t part) {
        for (int64_t index = tokens.rows * part / parts; index < tokens.rows * (part + 1) / parts; ++index) {
            const auto [row, target] = tokens.sorted[index];
            LogitSums merged{};
            float logProb = 0;
            float entropy = 0;
            if (index < tokens.counted) {
                merged = Merged(sums + (index * tokens.slices), tokens.slices, tokens.inverseTemperature);
                if (target < 0 || target >= tokens.classes) {
                    // Both results and the whole gradient follow from the total.
                    targetLogits[index] = merged.total = std::numeric_limits<float>::quiet_NaN();
                }
                // The search for the maximum passes over a NaN.
                merged.maximum = std::isnan(merged.total) ? merged.total : merged.maximum;
                // Adding the logarithm to a large maximum first would round it away.
                const float logTotal = std::log(merged.total);
                logProb = ((targetLogits[index] - merged.maximum) * tokens.inverseTemperature) - logTotal;
                entropy = logTotal - (merged.moment / merged.total);
            }
            SetTokenValue(tensors.log_probs, row, logProb);
            SetTokenValue(tensors.entropy, row, entropy);
            SetTokenValue(tensors.maximum, row, merged.maximum);
            SetTokenValue(tensors.total, row, merged.total);
            SetTokenValue(tensors.moment, row, merged.moment);
        }
    });
}

void TokenLogProbsGrad(Context& context, const TokenLogProbsGradTensors& tensors,
                       const TokenLogProbsGradAttributes& attributes) {
    const NkCpuTensor& gradLogits = tensors.grad_logits;
    const Tokens tokens(context, tensors.logits, tensors.targets, attributes.temperature,
                        attributes.ignore_index);
    const auto differentiate =
        context.Kernels().logitGrad[gradLogits.dtype][tensors.grad_entropy.data != nullptr ? 1 : 0];
    AdviseHugePages(gradLogits.data, tokens.rows * tokens.classes * ElementBytes(gradLogits.dtype));
    tokens.ForEachSlice(context, 0, tokens.counted, [&](int64_t index, int64_t column) {
        const Token& token = tokens.sorted[index];
        const float atTarget =
            TokenValue<float>(tensors.grad_log_probs, token.row) * tokens.inverseTemperature;
        const float share = 1 / TokenValue<float>(tensors.total, token.row);
        const float slope =
            -TokenValue<float>(tensors.grad_entropy, token.row) * tokens.inverseTemperature * share;
        const float offset = -(atTarget + (slope * TokenValue<float>(tensors.moment, token.row))) * share;
        differentiate({tokens.SliceOf(token, column),
                       Tokens::From(gradLogits, (token.row * tokens.classes) + column),
                       TokenValue<float>(tensors.maximum, token.row), slope, offset, atTarget,
                       token.target < column ? -1 : std::min(token.target - column, kSliceWidth)});
    });
    tokens.ForEachSlice(context, tokens.counted, tokens.rows, [&](int64_t index, int64_t column) {
        std::memset(Tokens::From(gradLogits, (tokens.sorted[index].row * tokens.classes) + column).data, 0,
                    std::min(kSliceWidth, tokens.classes - column) * ElementBytes(gradLogits.dtype));
    });
}

}  // namespace normkit
