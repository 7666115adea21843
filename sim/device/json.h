// Writes JSON text, and puts the commas in.
#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <type_traits>

#include "fault.h"

namespace ascsim {

class Json {
public:
    Json() {
        out_.imbue(std::locale::classic());
        out_.precision(12);
    }

    Json& Open(char bracket) {
        Separate() << bracket;
        needsComma_ = false;
        return *this;
    }
    Json& Close(char bracket) {
        out_ << bracket;
        needsComma_ = true;
        return *this;
    }
    Json& Key(const char* key) {
        Value(key).out_ << ':';
        needsComma_ = false;
        return *this;
    }

    template <typename T>
    Json& Value(const T& value) {
        if constexpr (std::is_arithmetic_v<T>) {
            Separate() << value;
        } else {
            Separate() << '"';
            for (const char letter : Text(value)) {
                out_ << (letter == '"' || letter == '\\' ? "\\" : "") << letter;
            }
            out_ << '"';
        }
        return *this;
    }

    template <typename T>
    Json& Member(const char* key, const T& value) {
        return Key(key).Value(value);
    }

    std::string String() const { return out_.str(); }

private:
    std::ostream& Separate() {
        out_ << (needsComma_ ? "," : "");
        needsComma_ = true;
        return out_;
    }

    std::ostringstream out_;
    bool needsComma_ = false;
};

}  // namespace ascsim
