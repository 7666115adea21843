#include "context.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <thread>

namespace normkit {
namespace {

// The fewest elements that are worth a thread; PyTorch's own figure.
constexpr int64_t kGrain = 32768;

bool forked = false;
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void AdviseHugePages(void* data, int64_t bytes) {
    // glibc maps each block of this size afresh, and faulting it in by small pages outlasts the kernel.
    constexpr int64_t kLeastBytes = 32 << 20;
    if (bytes < kLeastBytes) {
        return;
    }
    const char* setting = std::getenv("NORMKIT_HUGE_PAGES");
    if (setting == nullptr || std::strcmp(setting, "0") != 0) {
        const auto page = static_cast<int64_t>(sysconf(_SC_PAGESIZE));
        const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % page);
        madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
    }
}

int64_t Context::PartsFor(int64_t items, int64_t size) const {
    return std::clamp<int64_t>(items * size / kGrain, 1, std::min(threads_, items));
}

// Results depend on the parts alone, not on how many threads OpenMP grants.
void Context::RunInParallel(int64_t parts, const std::function<void(int64_t)>& body) const {
    const auto run = [&] {
    // The team has PyTorch's size, since libgomp ends the threads that one leaves out.
#pragma omp parallel for schedule(static, 1) num_threads(threads_)
        for (int64_t part = 0; part < parts; ++part) {
            body(part);
        }
    };
    if (forked) {
        // The forking thread's team is gone in the child, and libgomp would wait for it for ever. A new
        // thread gets its own. No signal can end the wait for it, so the caller's tensors outlive the work.
        std::thread(run).join();
    } else {
        run();
    }
}

}  // namespace normkit
