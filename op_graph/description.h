// An operator's description: its operands, their dtypes, its attributes and its shape rule. The OpDef, graph
// inference, tiling's checks and the PyTorch call path are all derived from it. It needs no CANN header.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace nk {

// The numbers are those of ge::DataType and aclDataType.
enum class Dtype : int32_t { kFloat32 = 0, kFloat16 = 1, kInt32 = 3, kBfloat16 = 27, kAbsent = 28 };
constexpr Dtype kFloatDtypes[] = {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16};
constexpr int64_t kNoDtype = -1;  // in an attribute that names a dtype

// aclnn refuses an empty list, even as a default. So across CANN's interfaces a list of integers that has
// none is this one entry.
constexpr int64_t kEmptyList = -1;

// An operand's dtype is given by the first of these that has a value. If none has, an input may have any
// float dtype, and an output is float32.
struct DtypeRule {
    const char* attribute = nullptr;
    const char* like[2] = {};  // inputs
    Dtype fixed = Dtype::kAbsent;
    bool orFloat32 = false;           // for an input
    const char* widenedBy = nullptr;  // for an output: a Bool attribute that turns float16 into float32
};

constexpr DtypeRule kAnyFloat{};
constexpr DtypeRule kFloat32{nullptr, {}, Dtype::kFloat32};
constexpr DtypeRule kInt32{nullptr, {}, Dtype::kInt32};

constexpr DtypeRule Like(const char* input, const char* ifAbsent = nullptr) {
    return {nullptr, {input, ifAbsent}};
}

constexpr DtypeRule LikeOrFloat32(const char* input) {
    return {nullptr, {input}, Dtype::kAbsent, true};
}

constexpr DtypeRule ChosenBy(const char* attribute, const char* otherwiseLike = nullptr) {
    return {attribute, {otherwiseLike}};
}

constexpr DtypeRule WidenedBy(const char* attribute, const char* input) {
    return {nullptr, {input}, Dtype::kAbsent, false, attribute};
}

struct OperandDef {
    std::string_view name;
    DtypeRule dtype;
    bool optional;
};

using AttributeValue =
    std::variant<bool, int64_t, double, std::string_view, std::vector<int64_t>, std::vector<bool>>;

enum class AttributeRole : uint8_t { kPlain, kEpsilon, kChoice, kDtype, kOutputMask, kViews };

struct AttributeDef {
    std::string_view name;
    AttributeValue byDefault;
    AttributeRole role;
    std::vector<std::string_view> choices;
};

class Backward;
class Call;

// Checks the inputs' shapes and sets the outputs'. An output that it leaves alone is [0].
using ShapeRule = void (*)(Call& call);
// Whether the kernel can read this input where it lies, given the sizes and strides of all inputs.
using ViewRule = bool (*)(const Call& call, std::string_view input);
// Lays out the backward for PyTorch's native call path: see backward.h.
using GradientRule = void (*)(Backward& backward);

// Every name is a string literal. The order of the calls is the order of the operator's arguments.
struct Description {
    explicit Description(const char* opType) : type(opType) {}

    Description& Input(const char* name, DtypeRule dtype) { return Add(inputs, {name, dtype, false}); }
    Description& OptionalInput(const char* name, DtypeRule dtype) { return Add(inputs, {name, dtype, true}); }
    Description& Output(const char* name, DtypeRule dtype) { return Add(outputs, {name, dtype, false}); }
    // These come last. One may have no memory even though output_mask asks for it.
    Description& OptionalOutput(const char* name, DtypeRule dtype) {
        return Add(outputs, {name, dtype, true});
    }

    Description& Bool(const char* name, bool value) { return Attribute(name, value); }
    Description& Int(const char* name, int64_t value) { return Attribute(name, value); }
    Description& Float(const char* name, double value) { return Attribute(name, value); }
    Description& Ints(const char* name, std::vector<int64_t> values) {
        return Attribute(name, std::move(values));
    }
    // A Float that is finite and not negative.
    Description& Epsilon(const char* name, double value) {
        return Attribute(name, value, AttributeRole::kEpsilon);
    }
    // A String. The first choice is the default.
    Description& Choice(const char* name, const std::vector<std::string_view>& choices) {
        return Add(attributes, {name, choices.front(), AttributeRole::kChoice, choices});
    }
    // An Int that names a float dtype, or is -1.
    Description& DtypeAttribute(const char* name) { return Attribute(name, kNoDtype, AttributeRole::kDtype); }
    // A flag for each output so far. One that is turned off is [0].
    Description& OutputMask() {
        return Attribute("output_mask", std::vector<bool>(outputs.size(), true), AttributeRole::kOutputMask);
    }
    // The last attribute, through which inputs are read in place: see views.h.
    Description& Views(ViewRule rule) {
        viewRule = rule;
        return Attribute("views", std::vector<int64_t>(inputs.size()), AttributeRole::kViews);
    }

    Description& Shapes(ShapeRule rule) {
        shapeRule = rule;
        return *this;
    }

    Description& Gradient(const char* opType, GradientRule rule) {
        gradientType = opType;
        gradientRule = rule;
        return *this;
    }

    // Shortens the OpDef's list of dtype combinations, which would triple with each free operand. Float16
    // meets bfloat16 there only among these inputs and dtype attributes, which must be all that decide a
    // required operand's dtype. aclnn looks at required operands alone, so it still takes every mix.
    Description& ListsMixesOf(std::vector<std::string_view> names) {
        listedMixes = std::move(names);
        return *this;
    }

    const char* type;
    std::vector<OperandDef> inputs;
    std::vector<OperandDef> outputs;
    std::vector<AttributeDef> attributes;
    ShapeRule shapeRule = nullptr;
    ViewRule viewRule = nullptr;
    const char* gradientType = nullptr;
    GradientRule gradientRule = nullptr;
    std::vector<std::string_view> listedMixes;

private:
    template <class Def>
    Description& Add(std::vector<Def>& defs, Def def) {
        defs.push_back(std::move(def));
        return *this;
    }

    Description& Attribute(const char* name, AttributeValue value,
                           AttributeRole role = AttributeRole::kPlain) {
        return Add(attributes, {name, std::move(value), role, {}});
    }
};

// A finished description, which can be found by its type.
struct Operator : Description {
    Operator(const Description& description) : Description(description) { All().push_back(this); }
    Operator(const Operator&) = delete;
    Operator& operator=(const Operator&) = delete;

    static std::vector<const Operator*>& All() {
        static std::vector<const Operator*> all;
        return all;
    }
};

}  // namespace nk
