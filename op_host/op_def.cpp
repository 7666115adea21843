// Derives an OpDef's operands, dtype combinations and attributes from the operator's description.
#include <set>

#include "operator.h"

namespace nk {
namespace {

// The dtypes of the inputs, then of the outputs.
using Combination = std::vector<Dtype>;

// Finds every combination that the dtype rules allow, by trying each value of what they leave free.
class Combinations {
public:
    explicit Combinations(const Description& op) : op_(op), call_(op) { VaryAttributes(0, {}); }

    // Sorted, so float32 comes first.
    const std::set<Combination>& All() const { return found_; }

private:
    struct Choices {
        bool float16 = false;
        bool bfloat16 = false;
        bool narrowOutsideMixes = false;

        bool Listed() const { return !(float16 && bfloat16 && narrowOutsideMixes); }
    };

    Choices With(Choices choices, std::string_view name, Dtype dtype) const {
        const auto& mixes = op_.listedMixes;
        const bool mayMix = mixes.empty() || std::find(mixes.begin(), mixes.end(), name) != mixes.end();
        choices.float16 |= dtype == Dtype::kFloat16;
        choices.bfloat16 |= dtype == Dtype::kBfloat16;
        choices.narrowOutsideMixes |= (dtype == Dtype::kFloat16 || dtype == Dtype::kBfloat16) && !mayMix;
        return choices;
    }

    void VaryAttributes(size_t index, Choices choices) {
        if (index == op_.attributes.size()) {
            return VaryInputs(0, choices);
        }
        const AttributeDef& attribute = op_.attributes[index];
        const auto widens = [&](const OperandDef& output) {
            return output.dtype.widenedBy != nullptr && attribute.name == output.dtype.widenedBy;
        };
        if (attribute.role == AttributeRole::kDtype) {
            for (const Dtype dtype : kFloatDtypes) {
                call_.attributes[index] = static_cast<int64_t>(dtype);
                VaryAttributes(index + 1, With(choices, attribute.name, dtype));
            }
        } else if (std::any_of(op_.outputs.begin(), op_.outputs.end(), widens)) {
            for (const bool widened : {false, true}) {
                call_.attributes[index] = widened;
                VaryAttributes(index + 1, choices);
            }
        } else {
            VaryAttributes(index + 1, choices);
        }
    }

    void VaryInputs(size_t index, Choices choices) {
        if (!choices.Listed()) {
            return;
        }
        if (index == op_.inputs.size()) {
            return Record();
        }
        const OperandDef& input = op_.inputs[index];
        const DtypeRule& rule = input.dtype;
        const bool isFree =
            rule.attribute == nullptr && rule.fixed == Dtype::kAbsent && rule.like[0] == nullptr;
        if (!isFree && rule.also == Dtype::kAbsent) {
            follows_.insert(index);
            return VaryInputs(index + 1, choices);
        }
        std::vector<Dtype> dtypes(std::begin(kFloatDtypes), std::end(kFloatDtypes));
        if (!isFree) {
            dtypes = {rule.like[0] != nullptr ? InputDtype(rule.like[0]) : rule.fixed, rule.also};
        }
        for (const Dtype dtype : dtypes) {
            call_.inputs[index].dtype = dtype;
            VaryInputs(index + 1, With(choices, input.name, dtype));
        }
    }

    // That of a free input, or of the one that it follows.
    Dtype InputDtype(std::string_view name) const {
        const size_t index = call_.Position(op_.inputs, name);
        return follows_.count(index) != 0 ? DtypeBy(op_.inputs[index].dtype, call_)
                                          : call_.inputs[index].dtype;
    }

    void Record() {
        Combination combination;
        for (size_t index = 0; index < op_.inputs.size(); ++index) {
            call_.inputs[index].dtype = InputDtype(op_.inputs[index].name);
            combination.push_back(call_.inputs[index].dtype);
        }
        InferDtypes(call_);
        for (const Operand& output : call_.outputs) {
            combination.push_back(output.dtype);
        }
        found_.insert(combination);
    }

    const Description& op_;
    Call call_;
    std::set<size_t> follows_;  // the inputs whose dtype is not free
    std::set<Combination> found_;
};

ops::OpParamDef& DeclareOperand(ops::OpParamDef& operand, bool optional, const Combinations& combinations,
                                size_t position) {
    std::vector<ge::DataType> dtypes;
    for (const Combination& combination : combinations.All()) {
        dtypes.push_back(static_cast<ge::DataType>(combination[position]));
    }
    const std::vector<ge::Format> formats(dtypes.size(), ge::FORMAT_ND);
    // Dtypes travel in the tiling data, so the first combination's binary serves them all.
    const std::vector<ge::DataType> ofBinary(dtypes.size(), dtypes.front());
    return operand.ParamType(optional ? ops::OPTIONAL : ops::REQUIRED)
        .DataType(dtypes)
        .DataTypeForBinQuery(ofBinary)
        .Format(formats)
        .UnknownShapeFormat(formats);
}

struct DeclareDefault {
    void operator()(bool value) const { attribute.Bool(value); }
    void operator()(int64_t value) const { attribute.Int(value); }
    void operator()(double value) const { attribute.Float(static_cast<float>(value)); }
    void operator()(std::string_view value) const { attribute.String(value.data()); }
    void operator()(const std::vector<int64_t>& values) const {
        attribute.ListInt(values.empty() ? std::vector<int64_t>{kEmptyList} : values);
    }
    void operator()(const std::vector<bool>& values) const { attribute.ListBool(values); }

    ops::OpAttrDef& attribute;
};

void DeclareChips(ops::OpDef& op) {
    // CANN's defaults, but for the last: it would let GE's mixed precision cast float32 operands to float16.
    ops::OpAICoreConfig config;
    config.DynamicCompileStaticFlag(true)
        .DynamicFormatFlag(true)
        .DynamicRankSupportFlag(true)
        .DynamicShapeSupportFlag(true)
        .NeedCheckSupportFlag(false)
        .PrecisionReduceFlag(false);
    op.AICore().AddConfig("ascend910b", config).AddConfig("ascend910_93", config);
#ifdef NK_ASCEND950  // only where the build is for it: a CANN that does not know the name would refuse it
    op.AICore().AddConfig("ascend950", config);
#endif
}

}  // namespace

void Declare(ops::OpDef& def, const Description& op) {
    const Combinations combinations(op);
    size_t position = 0;
    for (const OperandDef& input : op.inputs) {
        DeclareOperand(def.Input(input.name.data()), input.optional, combinations, position++)
            .AutoContiguous();
    }
    for (const OperandDef& output : op.outputs) {
        DeclareOperand(def.Output(output.name.data()), output.optional, combinations, position++);
    }
    for (const AttributeDef& attribute : op.attributes) {
        std::visit(DeclareDefault{def.Attr(attribute.name.data()).AttrType(ops::OPTIONAL)},
                   attribute.byDefault);
    }
    DeclareChips(def);
}

}  // namespace nk
