// Applies a description to a call: checks what came, and works out the outputs' dtypes and shapes.
#pragma once

#include <cmath>
#include <ostream>

#include "call.h"

namespace nk {

inline std::ostream& operator<<(std::ostream& text, Dtype dtype) {
    switch (dtype) {
        case Dtype::kFloat32:
            return text << "float32";
        case Dtype::kFloat16:
            return text << "float16";
        case Dtype::kBfloat16:
            return text << "bfloat16";
        case Dtype::kInt32:
            return text << "int32";
        case Dtype::kInt64:
            return text << "int64";
        case Dtype::kAbsent:
            return text << "nothing";
    }
    return text << "ge::DataType " << static_cast<int32_t>(dtype);
}

inline bool IsFloat(int64_t code) {
    return std::any_of(std::begin(kFloatDtypes), std::end(kFloatDtypes),
                       [code](Dtype dtype) { return static_cast<int64_t>(dtype) == code; });
}

// kAbsent if the rule leaves it open.
inline Dtype DtypeBy(const DtypeRule& rule, const Call& call) {
    if (rule.attribute != nullptr && call.Int(rule.attribute) != kNoDtype) {
        return static_cast<Dtype>(call.Int(rule.attribute));
    }
    for (const char* input : rule.like) {
        if (input != nullptr && call.Has(input)) {
            const Dtype dtype = call[input].dtype;
            const bool widened =
                rule.widenedBy != nullptr && dtype == Dtype::kFloat16 && call.Bool(rule.widenedBy);
            return widened ? Dtype::kFloat32 : dtype;
        }
    }
    return rule.fixed;
}

inline void CheckInputDtype(const OperandDef& input, Dtype dtype, const Call& call) {
    const Dtype expected = DtypeBy(input.dtype, call);
    // If the input that this one follows has no float dtype, that one is the one to refuse.
    const bool isBound = input.dtype.fixed != Dtype::kAbsent || IsFloat(static_cast<int64_t>(expected));
    if (dtype == Dtype::kAbsent) {
        Require(input.optional, input.name, " is missing");
    } else if (!isBound) {
        Require(IsFloat(static_cast<int64_t>(dtype)), input.name,
                " must be float32, float16 or bfloat16, got ", dtype);
    } else {
        const Dtype also = input.dtype.also;
        if (also == Dtype::kAbsent || also == expected) {
            Require(dtype == expected, input.name, " must be ", expected, ", got ", dtype);
        }
        Require(dtype == expected || dtype == also, input.name, " must be ", expected, " or ", also, ", got ",
                dtype);
    }
}

inline void CheckChoice(const AttributeDef& attribute, std::string_view value) {
    const std::vector<std::string_view>& choices = attribute.choices;
    if (std::find(choices.begin(), choices.end(), value) == choices.end()) {
        std::ostringstream list;
        for (size_t index = 0; index < choices.size(); ++index) {
            list << (index == 0                   ? ""
                     : index + 1 < choices.size() ? ", "
                                                  : " or ")
                 << '"' << choices[index] << '"';
        }
        Refuse(attribute.name, " must be ", list.str(), ", got \"", value, '"');
    }
}

inline void CheckAttributes(const Call& call) {
    for (size_t index = 0; index < call.attributes.size(); ++index) {
        const AttributeDef& attribute = call.op->attributes[index];
        const AttributeValue& value = call.attributes[index];
        const double real = std::holds_alternative<double>(value) ? std::get<double>(value) : 0;
        if (attribute.role == AttributeRole::kFinite) {
            Require(std::isfinite(real), attribute.name, " must be finite, got ", real);
        } else if (attribute.role == AttributeRole::kFiniteAndNotNegative) {
            Require(std::isfinite(real) && real >= 0, attribute.name,
                    " must be finite and not negative, got ", real);
        } else if (attribute.role == AttributeRole::kFiniteAndPositive) {
            Require(std::isfinite(real) && real > 0, attribute.name, " must be finite and positive, got ",
                    real);
        } else if (attribute.role == AttributeRole::kChoice) {
            CheckChoice(attribute, std::get<std::string_view>(value));
        } else if (attribute.role == AttributeRole::kDtype) {
            const int64_t code = std::get<int64_t>(value);
            Require(code == kNoDtype || IsFloat(code), attribute.name,
                    " must be -1 (not given), 0 (float32), 1 (float16) or 27 (bfloat16), got ", code);
        } else if (attribute.role == AttributeRole::kOutputMask) {
            const size_t flags = std::get<std::vector<bool>>(value).size();
            Require(flags == call.outputs.size(), "output_mask must have ", call.outputs.size(),
                    " entries, got ", flags);
        }
    }
}

// For attributes that have passed CheckAttributes, as is InferShapes.
inline void InferDtypes(Call& call) {
    for (size_t index = 0; index < call.inputs.size(); ++index) {
        CheckInputDtype(call.op->inputs[index], call.inputs[index].dtype, call);
    }
    for (size_t index = 0; index < call.outputs.size(); ++index) {
        const Dtype dtype = DtypeBy(call.op->outputs[index].dtype, call);
        call.outputs[index].dtype = dtype == Dtype::kAbsent ? Dtype::kFloat32 : dtype;
    }
}

inline void InferShapes(Call& call) {
    for (Operand& output : call.outputs) {
        output.sizes = NoOutput();
    }
    call.op->shapeRule(call);
    for (size_t index = 0; index < call.attributes.size(); ++index) {
        if (call.op->attributes[index].role == AttributeRole::kOutputMask) {
            const auto& mask = std::get<std::vector<bool>>(call.attributes[index]);
            for (size_t output = 0; output < mask.size(); ++output) {
                if (!mask[output]) {
                    call.outputs[output].sizes = NoOutput();
                }
            }
        }
    }
}

}  // namespace nk
