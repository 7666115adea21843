// What a kernel prints goes to standard output at once, in the order in which the simulator runs the cores.
#include <cstdio>
#include <cstring>
#include <sstream>

#include "chip.h"
#include "conversion.h"
#include "fault.h"

namespace ascsim {
namespace {

// As on the chip, a value carries its own width, so %d takes any integer.
std::string Format(std::string_view format, const Printed* values, uint64_t count) {
    std::ostringstream text;
    const Printed* const end = values + count;
    for (size_t at = 0; at < format.size(); ++at) {
        const size_t letter = format[at] == '%' ? format.find_first_of("%diuxfsp", at + 1) : format.npos;
        if (letter == format.npos || (format[letter] != '%' && values == end)) {
            text << format[at];
            continue;
        }
        at = letter;
        // clang-format off
        switch (format[letter]) {
            case '%': text << '%'; continue;
            case 'f': text << std::fixed << values->real; break;
            case 's': text << (values->text != nullptr ? values->text : "(not a string)"); break;
            case 'u': text << std::dec << static_cast<uint64_t>(values->integer); break;
            case 'x': text << std::hex << values->integer; break;
            case 'p': text << "0x" << std::hex << values->integer; break;
            default:  text << std::dec << values->integer;
        }
        // clang-format on
        ++values;
    }
    return text.str();
}

void Write(const Core& core, const std::string& text) {
    const bool isReplay = core.chip.sought.serial != 0;
    if (!isReplay) {
        std::fputs(text.c_str(), stdout);
        std::fflush(stdout);
    }
}

void Dump(const Core& core, const uint8_t* data, Element element, uint32_t label, int64_t count) {
    std::ostringstream text;
    text << Text("DumpTensor: desc=", label, " on core ", core.index, " at ", core.site, "\n[");
    for (int64_t index = 0; index < count; ++index, data += element.bytes) {
        text << (index == 0 ? "" : ", ");
        if (element.type >= Type::kHalf) {
            float value = 0;
            Widen(element.type, data, &value, 1);
            text << value;
            continue;
        }
        uint64_t bits = 0;
        std::memcpy(&bits, data, element.bytes);
        // The engine knows the signed types up to 32 bits by name, and takes 64 bits as signed.
        const int unused = element.type == Type::kOther ? 0 : 64 - 8 * element.bytes;
        text << (static_cast<int64_t>(bits << unused) >> unused);
    }
    Write(core, text.str() + "]\n");
}

}  // namespace

void Print(const char* format, const Printed* values, uint64_t count) {
    Write(RunningCore(), Format(format, values, count));
}

void FailAssertion(const char* condition, const char* format, const Printed* values, uint64_t count,
                   Site site) {
    OnCore("assert", site, [&](Core&) {
        Refuse(Check::kLaunch, Text("`", condition, "` does not hold. ", Format(format, values, count)));
    });
}

void DumpLocal(const LocalRef& at, Element element, uint32_t label, int64_t count, Site site) {
    OnCore("DumpTensor", site, [&](Core& core) {
        core.RequireValid(at, Footprint::Range(at.address, count * element.bytes), "the tensor");
        Dump(core, &core.ub.data[at.address], element, label, count);
    });
}

void DumpGlobal(const GlobalRef& at, Element element, uint32_t label, int64_t count, Site site) {
    OnCore("DumpTensor", site, [&](Core& core) {
        GlobalMemory& memory = core.chip.memory;
        const GlobalSpan span = memory.Locate(at, 1, count * element.bytes, 0, false);
        Dump(core, memory.Data(span.region) + span.offset, element, label, count);
    });
}

}  // namespace ascsim
