// A stack on which one core's kernel runs, so that it can be paused in the middle.
#pragma once

#include <ucontext.h>

#include <cstddef>

namespace ascsim {

class Fiber {
public:
    Fiber();
    Fiber(const Fiber&) = delete;
    Fiber& operator=(const Fiber&) = delete;
    ~Fiber();

    // Abandons whatever the fiber was running, with no unwinding. Kernels own no heap, so nothing leaks.
    void Load(void (*body)());
    void Resume() { swapcontext(&caller_, &own_); }
    void Pause() { swapcontext(&own_, &caller_); }

private:
    void* stack_;
    ucontext_t own_ = {};
    ucontext_t caller_ = {};
};

}  // namespace ascsim
