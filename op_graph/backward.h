// One backward pass through an operator, as its gradient rule lays it out: what the gradient operator is
// given, and where each input's gradient then comes from.
#pragma once

#include <bitset>

#include "call.h"

namespace nk {

using Flags = std::bitset<32>;  // one for each input, or for each output

struct Source {
    enum Kind : uint8_t { kNothing, kInput, kOutput, kGradientOfOutput, kOutputOfGradientOperator };

    Kind kind = kNothing;
    size_t index = 0;
    bool widened = false;  // it is passed as float32
};

class Backward {
public:
    // `call` is the forward, without strides. `came` marks the outputs that have a
    // gradient.
    Backward(const Call& call, const Description& gradientOp, Flags needed, Flags came)
        : forward(call),
          gradient(gradientOp),
          arguments(gradientOp.inputs.size()),
          results(call.inputs.size()),
          needed_(needed),
          came_(came) {
        forward.op->gradientRule(*this);
        for (size_t index = 0; index < gradient.attributes.size(); ++index) {
            if (gradientOp.attributes[index].role == AttributeRole::kOutputMask) {
                auto& mask = std::get<std::vector<bool>>(gradient.attributes[index]);
                for (size_t output = 0; output < mask.size(); ++output) {
                    mask[output] = wanted[output];
                }
            }
        }
    }

    bool Needs(std::string_view input) const { return needed_[InputAt(input)]; }
    bool Came(std::string_view output) const {
        return came_[OutputAt(output)] && forward.Shape(output) != NoOutput();
    }

    // An operand of the forward, unless that is absent or [0], or else an output of the gradient operator.
    Source Named(std::string_view name) const {
        if (const size_t input = Call::Find(forward.op->inputs, name); input < forward.inputs.size()) {
            return forward.Has(name) ? Source{Source::kInput, input} : Source{};
        }
        if (const size_t output = Call::Find(forward.op->outputs, name); output < forward.outputs.size()) {
            return forward.Shape(name) != NoOutput() ? Source{Source::kOutput, output} : Source{};
        }
        return {Source::kOutputOfGradientOperator, gradient.Position(gradient.op->outputs, name)};
    }
    Source GradOf(std::string_view output) const {
        return Came(output) ? Source{Source::kGradientOfOutput, OutputAt(output)} : Source{};
    }
    Source Widened(std::string_view input) const {
        return forward.Has(input) ? Source{Source::kInput, InputAt(input), true} : Source{};
    }

    // Fills an input of the gradient operator.
    void Pass(std::string_view name, Source source) {
        arguments[gradient.Position(gradient.op->inputs, name)] = source;
    }

    // Says where an input's gradient comes from, if it is needed.
    void Give(std::string_view input, Source source) {
        if (Needs(input)) {
            results[InputAt(input)] = source;
            if (source.kind == Source::kOutputOfGradientOperator) {
                wanted.set(source.index);
            }
        }
    }

    const Call& forward;
    Call gradient;                  // only its attributes are set
    std::vector<Source> arguments;  // for each input of the gradient operator
    std::vector<Source> results;    // for each input of the forward
    Flags wanted;                   // of the gradient operator's outputs

private:
    size_t InputAt(std::string_view name) const { return forward.Position(forward.op->inputs, name); }
    size_t OutputAt(std::string_view name) const { return forward.Position(forward.op->outputs, name); }

    Flags needed_;
    Flags came_;
};

}  // namespace nk
