// The one autograd node of all operators. Each description's gradient rule says what it saves and calls.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>

#include "arguments.h"
#include "backward.h"
#include "launcher.h"
#include "recent.h"

namespace nk {

// A torch op with its description. Never freed, so an autograd node may keep its address.
struct Binding {
    const Description& description;
    c10::OperatorHandle handle;
    std::vector<int32_t> paddedAt;  // for each input, as declarations/form.py says, with 1 for None
    bool followsLayout;             // likewise
    const Binding* gradient = nullptr;
    const Launcher* cpu = nullptr;
    const Launcher* npu = nullptr;
};

using Tensors = c10::SmallVector<at::Tensor, kMostOperands>;

// The first two are the dispatcher's. The others go around it, and leave an output of shape [0] undefined.
// The last is for a public function: it pads the inputs' axes, and leaves the statistics undefined too.
enum class Entry : uint8_t { kBelowAutograd, kAutograd, kShortcut, kFunction };

// Runs a call on plain tensors, or returns false. `tensors` gets the inputs and then the outputs.
bool TryToRun(const Binding& binding, Arguments arguments, Entry entry, Tensors& tensors);

// The forward's outputs that have a gradient. The others are statistics.
inline Flags Differentiable(const Backward& whole) {
    Flags outputs;
    for (const Source& source : whole.arguments) {
        if (source.kind == Source::kGradientOfOutput) {
            outputs.set(source.index);
        }
    }
    return outputs;
}

// What the node does at a forward with these arguments.
struct Recording {
    Recording(const Binding& binding, Arguments arguments, const Call& call, Flags needed) {
        const Backward whole(call, binding.gradient->description, needed, Flags().set());
        for (size_t index = 0; index < call.inputs.size(); ++index) {
            possible = possible && (!needed[index] || whole.results[index].kind != Source::kNothing);
        }
        // In the order of the gradient operator's inputs, as on the Python path. A checkpoint pairs saved
        // tensors by their order, and its second forward may take the other path.
        for (const auto& [kind, index, widened] : whole.arguments) {
            if (kind == Source::kInput || kind == Source::kOutput) {
                saved.push_back(kind == Source::kInput ? index : call.inputs.size() + index);
            }
        }
        differentiable = Differentiable(whole);
        c10::impl::GenericList list(c10::AnyType::get());
        list.emplace_back(reinterpret_cast<int64_t>(&binding));
        list.emplace_back(static_cast<int64_t>(needed.to_ulong()));
        list.emplace_back(static_cast<int64_t>(differentiable.to_ulong()));
        for (const c10::IValue& attribute : arguments.slice(call.inputs.size())) {
            list.push_back(attribute.deepcopy());
        }
        for (size_t index = 0; index < call.inputs.size(); ++index) {
            const auto sizes =
                arguments[index].isNone() ? c10::IntArrayRef() : arguments[index].toTensor().sizes();
            list.emplace_back(static_cast<int64_t>(call.inputs[index].dtype));
            list.emplace_back(static_cast<int64_t>(sizes.size()));
            for (const int64_t size : sizes) {
                list.emplace_back(size);
            }
        }
        notes = list;
    }

    bool possible = true;       // the rule gives every gradient that is needed
    Flags differentiable;       // of the outputs
    std::vector<size_t> saved;  // among the inputs and then the outputs
    c10::IValue
        notes;  // all else that the node keeps: one list, since compiled autograd takes only plain values
};

// What the node does at a backward, from a Recording's notes and the node's outputs that have a gradient.
struct Replay {
    Replay(Arguments notes, Flags cameToNode)
        : binding(*reinterpret_cast<const Binding*>(notes[0].toInt())),
          needed(notes[1].toInt()),
          differentiable(notes[2].toInt()),
          call(ReadForward(notes.data() + 3)),
          whole(call, binding.gradient->description, needed, Flags().set()),
          backward(call, binding.gradient->description, needed, Came(cameToNode)) {
        AppendAttributes(backward.gradient, attributes);
    }

    // The position of an output among the node's.
    size_t NodeOutput(size_t output) const {
        return (differentiable << (differentiable.size() - output)).count();
    }

    const Binding& binding;
    Flags needed;
    Flags differentiable;
    std::vector<Dims> givenSizes;  // of the inputs, before they were padded
    Call call;
    Backward whole;  // which decided what was saved
    Backward backward;
    std::vector<c10::IValue> attributes;

private:
    Call ReadForward(const c10::IValue* next) {
        Call call(binding.description);
        ReadAttributes(next, call);
        next += TorchAttributeCount(binding.description);
        for (Operand& input : call.inputs) {
            input.dtype = static_cast<Dtype>(next++->toInt());
            input.sizes.resize(next++->toInt());
            for (int64_t& size : input.sizes) {
                size = next++->toInt();
            }
            givenSizes.push_back(input.sizes);
            PadAxes(input, call.inputs[0].sizes.size(), binding.paddedAt[givenSizes.size() - 1]);
        }
        InferDtypes(call);
        InferShapes(call);
        return call;
    }

    Flags Came(Flags cameToNode) const {
        Flags came;
        for (size_t output = 0; output < call.outputs.size(); ++output) {
            came[output] = differentiable[output] && cameToNode[NodeOutput(output)];
        }
        return came;
    }
};

// As _refresh_statistics in ops/autograd.py does, for the gradient operator's arguments.
inline void RefreshStatistics(const Replay& replay, c10::SmallVectorImpl<c10::IValue>& arguments) {
    const Backward& backward = replay.backward;
    torch::jit::Stack stack;
    for (size_t position = 0; position < backward.arguments.size(); ++position) {
        const Source& source = backward.arguments[position];
        if (source.kind != Source::kOutput || replay.differentiable[source.index]) {
            continue;
        }
        if (stack.empty()) {
            const auto& taken = backward.gradient.op->inputs;
            const auto& inputs = replay.call.op->inputs;
            const bool isOwnData =
                backward.arguments[Call::Find(taken, inputs[0].name)].kind == Source::kInput;
            for (const OperandDef& input : inputs) {
                const size_t at = Call::Find(taken, input.name);
                stack.push_back(at < taken.size() && (isOwnData || !input.optional) ? arguments[at]
                                                                                    : c10::IValue());
            }
            AppendAttributes(replay.call, stack);
            // That key has the reference.
            replay.binding.handle.callBoxedForDispatchKey(c10::DispatchKey::FuncTorchBatchedDecomposition,
                                                          stack);
        }
        arguments[position] = stack[source.index];
    }
}

// A forward that has run.
struct Finished {
    const Recording& recording;
    at::TensorList tensors;
    size_t inputCount;
};

// Its inputs are those that need a gradient, and its outputs those that have one.
struct NormkitBackward : torch::autograd::Function<NormkitBackward> {
    using Context = torch::autograd::AutogradContext;
    using Variables = torch::autograd::variable_list;

    static Variables forward(Context* context, at::TensorList /*inputs*/, const Finished* finished) {
        const auto& [recording, tensors, inputCount] = *finished;
        Variables saved;
        saved.reserve(recording.saved.size());
        for (const size_t position : recording.saved) {
            saved.push_back(tensors[position]);
        }
        context->save_for_backward(std::move(saved));
        context->set_materialize_grads(false);
        context->saved_data["notes"] = recording.notes;
        Variables outputs;
        for (size_t index = inputCount; index < tensors.size(); ++index) {
            if (recording.differentiable[index - inputCount]) {
                outputs.push_back(tensors[index]);
            }
        }
        return outputs;
    }

    static Variables backward(Context* context, const Variables& incoming) {
        const Arguments notes = context->saved_data["notes"].toListRef();
        Flags came;
        for (size_t index = 0; index < incoming.size(); ++index) {
            came[index] = incoming[index].defined();
        }
        Key key;
        key.Add(static_cast<int64_t>(came.to_ulong()));
        key.Add(notes);
        const auto replay = Recent<Replay>(key, [&] { return std::make_shared<Replay>(notes, came); });

        Variables results(replay->needed.count() + 1);  // the last is that of `finished`
        if (came.none()) {
            return results;
        }
        const Variables saved = context->get_saved_variables();
        Tensors computed;
        if (replay->backward.wanted.any()) {
            CallGradientOperator(*replay, saved, incoming, computed);
        }
        for (size_t input = 0, next = 0; input < replay->backward.results.size(); ++input) {
            const auto [kind, index, widened] = replay->backward.results[input];
            if (kind == Source::kGradientOfOutput) {
                results[next] = incoming[replay->NodeOutput(index)];
            } else if (kind == Source::kOutputOfGradientOperator) {
                results[next] = computed[replay->backward.arguments.size() + index];
            }
            if (kind != Source::kNothing && replay->givenSizes[input] != replay->call.inputs[input].sizes) {
                results[next] = results[next].view(replay->givenSizes[input]);
            }
            next += replay->needed[input] ? 1 : 0;
        }
        return results;
    }

private:
    // `tensors` is as TryToRun leaves it.
    static void CallGradientOperator(const Replay& replay, const Variables& saved, const Variables& incoming,
                                     Tensors& tensors) {
        const Backward& backward = replay.backward;
        c10::SmallVector<c10::IValue, kMostOperands> arguments(backward.arguments.size());
        for (size_t position = 0, next = 0; position < arguments.size(); ++position) {
            const auto [kind, index, widened] = backward.arguments[position];
            if (kind != Source::kNothing) {
                const at::Tensor& tensor =
                    kind == Source::kGradientOfOutput ? incoming[replay.NodeOutput(index)] : saved[next];
                arguments[position] = widened ? tensor.to(at::kFloat) : tensor;
            }
            const Source::Kind kept = replay.whole.arguments[position].kind;
            next += kept == Source::kInput || kept == Source::kOutput ? 1 : 0;
        }
        const auto isPlain = [](const c10::IValue& input) {
            return input.isNone() || ArePlain(input.toTensor().key_set());
        };
        const bool differentiated = at::GradMode::is_enabled();
        const bool plain = !differentiated && MaySkipDispatcher() &&
                           std::all_of(arguments.begin(), arguments.end(), isPlain);
        arguments.append(replay.attributes.begin(), replay.attributes.end());
        if (plain && TryToRun(*replay.binding.gradient, arguments, Entry::kShortcut, tensors)) {
            return;
        }
        if (differentiated) {
            RefreshStatistics(replay, arguments);
        }
        torch::jit::Stack stack(arguments.begin(), arguments.end());
        replay.binding.gradient->handle.callBoxed(stack);
        tensors.assign(backward.arguments.size(), at::Tensor());
        for (const c10::IValue& output : stack) {
            tensors.push_back(output.toTensor());
        }
    }
};

}  // namespace nk
