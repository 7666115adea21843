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

    bool Present() const { return dtype != Dtype::kAbsent; }
};

class Call {
public:
    // With no input, and every attribute at its default.
    explicit Call(const Description& description)
        : op(&description), inputs(op->inputs.size()), outputs(op->outputs.size()) {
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

    // A gradient has its operand's shape, and that of an absent operand stays [0].
    void SetShapeLike(std::string_view output, std::string_view input) {
        if (Has(input)) {
            SetShape(output, Shape(input));
        }
    }

    // An absent input passes. `source` names the operand that implies the shape.
    void RequireShape(std::string_view input, const Dims& expected, std::string_view source) const {
        const Operand& given = (*this)[input];
        Require(!given.Present() || CanMatch(given.sizes, expected), input, " must be ", expected,
                " to match ", source, ", got ", given.sizes);
    }

    const Dims& RequireRank(std::string_view input, size_t least, size_t most = kMaxRank) const {
        const Dims& dims = Shape(input);
        Require(!dims.RankKnown() || (least <= dims.size() && dims.size() <= most), input, " must have ",
                least, " to ", most, " axes, got ", dims);
        return dims;
    }

    // `when` ends the sentence "x must be absent ...".
    void RequireAbsent(std::initializer_list<std::string_view> names, std::string_view when) const {
        for (const std::string_view name : names) {
            Require(!Has(name), name, " must be absent ", when);
        }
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
    template <class Def>
    static size_t Find(const std::vector<Def>& defs, std::string_view name) {
        size_t position = 0;
        while (position < defs.size() && defs[position].name != name) {
            ++position;
        }
        return position;
    }

    template <class T>
    const T& Value(std::string_view name) const {
        return std::get<T>(attributes[Position(op->attributes, name)]);
    }
};

}  // namespace nk
