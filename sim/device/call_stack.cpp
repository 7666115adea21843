#include "call_stack.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <sstream>

#include "fault.h"

namespace ascsim {
namespace {

using Lines = std::vector<std::string>;

std::string OutputOf(Lines command) {
    std::vector<char*> arguments;
    for (std::string& word : command) {
        arguments.push_back(word.data());
    }
    arguments.push_back(nullptr);
    std::array<int, 2> ends = {};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) {
        return {};
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t child = 0;
    const bool started =
        posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ) == 0;
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    std::string output;
    std::array<char, 4096> chunk;
    for (ssize_t got = 0; (got = read(ends[0], chunk.data(), chunk.size())) > 0;) {
        output.append(chunk.data(), got);
    }
    close(ends[0]);
    if (started) {
        waitpid(child, nullptr, 0);
    }
    return output;
}

// Inlined calls make one address stand for several lines.
Lines Symbolise(const std::vector<void*>& returns) {
    Dl_info engine = {};
    dladdr(reinterpret_cast<void*>(&CallersOf), &engine);
    Lines command = {"addr2line", "--inlines", "--basenames"};
    const void* kernel = nullptr;
    for (void* address : returns) {
        Dl_info library = {};
        if (dladdr(address, &library) == 0 || library.dli_fbase == engine.dli_fbase) {
            continue;
        }
        if (kernel == nullptr) {
            kernel = library.dli_fbase;
            command.push_back(Text("--exe=", library.dli_fname));
        }
        if (library.dli_fbase == kernel) {
            std::ostringstream call;  // the byte before a return address is in the call
            call << std::hex << static_cast<char*>(address) - static_cast<char*>(library.dli_fbase) - 1;
            command.push_back(call.str());
        }
    }
    Lines lines;
    std::istringstream output(kernel == nullptr ? "" : OutputOf(command));
    for (std::string line; std::getline(output, line);) {
        if (line.find('?') == std::string::npos) {
            lines.push_back(line.substr(0, line.find(" (discriminator")));
        }
    }
    return lines;
}

}  // namespace

Lines CallersOf(const Site& site) {
    static std::map<std::vector<void*>, Lines> known;
    std::vector<void*> returns(64);
    returns.resize(backtrace(returns.data(), static_cast<int>(returns.size())));
    const auto [entry, isNew] = known.try_emplace(returns);
    if (isNew) {
        entry->second = Symbolise(returns);
    }
    const Lines& lines = entry->second;
    const auto own = std::find(lines.begin(), lines.end(), NameOf(site));
    return own == lines.end() ? Lines() : Lines(own + 1, lines.end());
}

}  // namespace ascsim
