// Remembers what has been worked out for a call. A model makes the same few calls over and over.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <cstring>
#include <memory>
#include <vector>

namespace nk {

// All of some arguments but the tensors' memory. Two keys are equal only if their arguments are.
class Key {
public:
    void Add(int64_t word) { words_.push_back(word); }

    void Add(c10::ArrayRef<c10::IValue> values) {
        Add(static_cast<int64_t>(values.size()));
        for (const c10::IValue& value : values) {
            Add(value);
        }
    }

    size_t Hash() const {
        uint64_t hash = 0;
        for (const int64_t word : words_) {
            hash = (hash + static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15;
        }
        return hash >> 32;
    }

    c10::IntArrayRef Words() const { return words_; }

private:
    enum Kind : uint8_t { kTensor, kInt, kBool, kDouble, kString, kList, kNone, kOther };

    template <class Range>
    void AddAll(Kind kind, const Range& range) {
        words_.append({kind, static_cast<int64_t>(range.size())});
        words_.append(range.begin(), range.end());
    }

    void Add(const c10::IValue& value) {
        if (value.isInt()) {
            words_.append({kInt, value.toInt()});
        } else if (value.isTensor() && value.toTensor().defined()) {
            const at::Tensor& tensor = value.toTensor();
            AddAll(kTensor, tensor.sizes());
            words_.append(tensor.strides().begin(), tensor.strides().end());
            Add(static_cast<int64_t>(tensor.scalar_type()));
        } else if (value.isBool()) {
            words_.append({kBool, value.toBool()});
        } else if (value.isDouble()) {
            const double real = value.toDouble();
            words_.append({kDouble, 0});
            std::memcpy(&words_.back(), &real, sizeof real);
        } else if (value.isString()) {
            AddAll(kString, value.toStringRef());
        } else if (value.isList()) {
            Add(int64_t{kList});
            Add(value.toListRef());
        } else {
            Add(int64_t{value.isNone() ? kNone : kOther});  // a call with any other is refused
        }
    }

    c10::SmallVector<int64_t, 192> words_;
};

// What `make` returns for this key, which it may be spared. Each thread has its own few hundred results.
template <class Value, class Make>
std::shared_ptr<const Value> Recent(const Key& key, const Make& make) {
    struct Slot {
        std::vector<int64_t> words;
        std::shared_ptr<const Value> value;
    };
    thread_local std::vector<Slot> slots(509);
    Slot& slot = slots[key.Hash() % slots.size()];
    if (!key.Words().equals(slot.words)) {
        std::vector<int64_t> words = key.Words().vec();
        slot.value = make();
        slot.words = std::move(words);
    }
    return slot.value;
}

}  // namespace nk
