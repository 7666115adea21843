#include "fiber.h"

#include <sys/mman.h>

#include <new>

namespace ascsim {
namespace {

constexpr size_t kStackBytes = size_t{1} << 20;
constexpr size_t kGuardBytes = size_t{1} << 16;  // a whole page on every host

}  // namespace

Fiber::Fiber()
    : stack_(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1,
                  0)) {
    if (stack_ == MAP_FAILED) {
        throw std::bad_alloc();
    }
    mprotect(stack_, kGuardBytes, PROT_NONE);
}

Fiber::~Fiber() {
    munmap(stack_, kStackBytes);
}

void Fiber::Load(void (*body)()) {
    getcontext(&own_);
    own_.uc_stack.ss_sp = stack_;
    own_.uc_stack.ss_size = kStackBytes;
    own_.uc_link = &caller_;
    makecontext(&own_, body, 0);
}

}  // namespace ascsim
