#include "context.h"

#include <pthread.h>

#include <algorithm>
#include <thread>

namespace normkit {
namespace {

// The fewest elements that are worth a thread; PyTorch's own figure.
constexpr int64_t kGrain = 32768;

bool forked = false;
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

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
