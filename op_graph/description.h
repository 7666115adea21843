// An operator's description: its operands, their dtypes, its attributes and its shape rule. It is the C++
// form of a declaration, whose fields python/normkit/declarations/form.py explains. The OpDef, graph
// inference, tiling's checks and the native call path all read it. It needs no CANN header.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace nk {

// The numbers are those of ge::DataType and aclDataType.
enum class Dtype : int32_t {
    kFloat32 = 0,
    kFloat16 = 1,
    kInt32 = 3,
    kInt64 = 9,
    kBfloat16 = 27,
    kAbsent = 28
};
constexpr Dtype kFloatDtypes[] = {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16};
constexpr int64_t kNoDtype = -1;  // in an attribute that names a dtype

// aclnn refuses an empty list, even as a default. So across CANN's interfaces a list of integers that has
// none is this one entry.
constexpr int64_t kEmptyList = -1;

// An operand's dtype is that of the attribute, else that of an input, else the fixed one. If none has a
// value, an input may have any float dtype, and an output is float32.
struct DtypeRule {
    constexpr DtypeRule& ChosenBy(const char* name) {
        attribute = name;
        return *this;
    }
    constexpr DtypeRule& Like(const char* input, const char* ifAbsent = nullptr) {
        like[0] = input;
        like[1] = ifAbsent;
        return *this;
    }
    constexpr DtypeRule& Or(Dtype dtype) {
        also = dtype;
        return *this;
    }
    constexpr DtypeRule& WidenedBy(const char* name) {
        widenedBy = name;
        return *this;
    }

    Dtype fixed = Dtype::kAbsent;
    const char* attribute = nullptr;
    const char* like[2] = {};
    Dtype also = Dtype::kAbsent;      // a second one that an input may have
    const char* widenedBy = nullptr;  // a Bool attribute that turns an output's float16 into float32
};

constexpr DtypeRule kAnyFloat{};

struct OperandDef {
    std::string_view name;
    DtypeRule dtype;
    bool optional;
};

using AttributeValue =
    std::variant<bool, int64_t, double, std::string_view, std::vector<int64_t>, std::vector<bool>>;

enum class AttributeRole : uint8_t {
    kPlain,
    kFinite,
    kFiniteAndNotNegative,
    kFiniteAndPositive,
    kChoice,
    kDtype,
    kOutputMask,
    kViews
};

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
    Description& Float(const char* name, double value, AttributeRole bound = AttributeRole::kPlain) {
        return Attribute(name, value, bound);
    }
    Description& Ints(const char* name, std::vector<int64_t> values) {
        return Attribute(name, std::move(values));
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
