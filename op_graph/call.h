// One call of an operator, with its operands and attributes by name.
#pragma once

#include <initializer_list>

#include "description.h"
#include "dims.h"

namespace nk {

struct Operand {
    Dtype dtype = Dtype::kAbsent;
    Dims sizes;
    Dims strides;  // in elements; graph inference has none for an input that is not a view
    std::string_view name = {};

    bool Present() const { return dtype != Dtype::kAbsent; }
};

class Call {
public:
    // With no input, and every attribute at its default.
    explicit Call(const Description& description)
        : op(&description), inputs(op->inputs.size()), outputs(op->outputs.size()) {
        for (size_t index = 0; index < inputs.size(); ++index) {
            inputs[index].name = op->inputs[index].name;
        }
        attributes.reserve(op->attributes.size());
        for (const AttributeDef& attribute : op->attributes) {
            attributes.push_back(attribute.byDefault);
        }
    }

    // An input or an output.
    const Operand& operator[](std::string_view name) const {
        const size_t input = Find(op->inputs, name);
        return input < inputs.size() ? inputs[input] : outputs[Position(op->outputs, name)];
    }

    bool Has(std::string_view input) const { return inputs[Position(op->inputs, input)].Present(); }
    const Dims& Shape(std::string_view name) const { return (*this)[name].sizes; }

    // Whether an input is present, a dtype attribute names a dtype, or a Bool is true.
    bool Given(std::string_view name) const {
        if (Find(op->inputs, name) < inputs.size()) {
            return Has(name);
        }
        return std::holds_alternative<bool>(Attribute(name)) ? Bool(name) : Int(name) != kNoDtype;
    }

    const AttributeValue& Attribute(std::string_view name) const {
        return attributes[Position(op->attributes, name)];
    }
    bool Bool(std::string_view name) const { return Value<bool>(name); }
    int64_t Int(std::string_view name) const { return Value<int64_t>(name); }
    float Float(std::string_view name) const { return static_cast<float>(Value<double>(name)); }
    std::string_view String(std::string_view name) const { return Value<std::string_view>(name); }
    const std::vector<int64_t>& Ints(std::string_view name) const {
        return Value<std::vector<int64_t>>(name);
    }

    void Set(std::string_view attribute, AttributeValue value) {
        attributes[Position(op->attributes, attribute)] = std::move(value);
    }

    void SetShape(std::string_view output, Dims sizes) {
        outputs[Position(op->outputs, output)].sizes = std::move(sizes);
    }

    // `source` names the operand that implies the shape.
    void RequireShape(std::string_view input, const Dims& expected, std::string_view source) const {
        Require(CanMatch(Shape(input), expected), input, " must be ", expected, " to match ", source,
                ", got ", Shape(input));
    }

    // `when` ends the sentence "x must be given ...".
    void RequireGiven(std::initializer_list<std::string_view> names, std::string_view when) const {
        for (const std::string_view name : names) {
            Require(Given(name), name, " must be given ", when);
        }
    }

    void RequireAbsent(std::initializer_list<std::string_view> names, std::string_view when) const {
        for (const std::string_view name : names) {
            if (Given(name)) {
                const bool isInput = Find(op->inputs, name) < inputs.size();
                const bool isBool = !isInput && std::holds_alternative<bool>(Attribute(name));
                Refuse(name, " must be ", isInput ? "absent " : isBool ? "false " : "-1 ", when);
            }
        }
    }

    // The number of defs, if none has the name.
    template <class Def>
    static size_t Find(const std::vector<Def>& defs, std::string_view name) {
        size_t position = 0;
        while (position < defs.size() && defs[position].name != name) {
            ++position;
        }
        return position;
    }

    template <class Def>
    size_t Position(const std::vector<Def>& defs, std::string_view name) const {
        const size_t position = Find(defs, name);
        Require(position < defs.size(), "the operator's own code asks for ", name,
                ", which it does not declare");
        return position;
    }

    const Description* op;
    std::vector<Operand> inputs;
    std::vector<Operand> outputs;
    std::vector<AttributeValue> attributes;

private:
    template <class T>
    const T& Value(std::string_view name) const {
        return std::get<T>(Attribute(name));
    }
};

}  // namespace nk
