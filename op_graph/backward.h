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
};

class Backward {
public:
    // `call` is the forward, without strides or the outputs' sizes. `came` marks the outputs that have a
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
    bool Came(std::string_view output) const { return came_[OutputAt(output)]; }

    // These fill the gradient operator's input `name`, unless there is nothing to fill it with.
    void PassInput(std::string_view name, std::string_view input) {
        Argument(name) = forward.Has(input) ? Source{Source::kInput, InputAt(input)} : Source{};
    }
    void PassInputs(std::initializer_list<std::string_view> names) {
        for (const std::string_view name : names) {
            PassInput(name, name);
        }
    }
    void PassOutput(std::string_view name, std::string_view output) {
        Argument(name) = {Source::kOutput, OutputAt(output)};
    }
    void PassGradient(std::string_view name, std::string_view output) {
        Argument(name) = Came(output) ? Source{Source::kGradientOfOutput, OutputAt(output)} : Source{};
    }

    // Passes rstd and mean, which are those of the last `axes` axes of the gradient operator's x. They are
    // constants, so a second derivative has them made afresh from x and epsilon.
    void PassStatistics(size_t axes, bool centred) {
        statisticsAxes = axes;
        PassOutput("rstd", "rstd");
        if (centred) {
            PassOutput("mean", "mean");
        }
    }

    void PassAttributes(std::initializer_list<std::string_view> names) {
        for (const std::string_view name : names) {
            gradient.Set(name, forward.attributes[forward.Position(forward.op->attributes, name)]);
        }
    }
    void PassDtype(std::string_view attribute, std::string_view input) {
        gradient.Set(attribute, forward.Has(input) ? static_cast<int64_t>(forward[input].dtype) : kNoDtype);
    }

    // The input's gradient, if it is needed, is this output of the gradient operator.
    void Take(std::string_view input, std::string_view gradientOutput) {
        if (Needs(input)) {
            const size_t output = gradient.Position(gradient.op->outputs, gradientOutput);
            results[InputAt(input)] = {Source::kOutputOfGradientOperator, output};
            wanted.set(output);
        }
    }
    // It is the very gradient that came for this output.
    void HandOn(std::string_view input, std::string_view output) {
        if (Needs(input)) {
            results[InputAt(input)] = {Source::kGradientOfOutput, OutputAt(output)};
        }
    }

    const Call& forward;
    Call gradient;                  // only its attributes are set
    std::vector<Source> arguments;  // for each input of the gradient operator
    std::vector<Source> results;    // for each input of the forward
    Flags wanted;                   // of the gradient operator's outputs
    size_t statisticsAxes = 0;

private:
    size_t InputAt(std::string_view name) const { return forward.Position(forward.op->inputs, name); }
    size_t OutputAt(std::string_view name) const { return forward.Position(forward.op->outputs, name); }
    Source& Argument(std::string_view name) {
        return arguments[gradient.Position(gradient.op->inputs, name)];
    }

    Flags needed_;
    Flags came_;
};

}  // namespace nk
