#include "exclusive_use.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <new>
#include <stdexcept>
#include <thread>

#include "c_api.h"
#include "session.h"

namespace ascsim {
namespace {

std::mutex ownerMutex;
std::condition_variable released;
bool isOwned = false;

// The owner holds this while it simulates, and a fork takes it, so that no child sees half an instruction.
std::mutex stepMutex;
std::atomic<int> waitingForks{0};

thread_local bool stopsOnInterrupt = false;
std::atomic<bool> wasInterrupted{false};
struct sigaction programsAction = {};

void NoteInterrupt(int signal) {
    wasInterrupted = true;
    programsAction.sa_handler(signal);
}

void ThrowIfInterrupted() {
    if (wasInterrupted && stopsOnInterrupt) {
        throw std::runtime_error("the launch was interrupted");
    }
}

void BeforeFork() {
    ++waitingForks;
    stepMutex.lock();
    ownerMutex.lock();
    SessionMutex().lock();
}

void AfterFork() {
    SessionMutex().unlock();
    ownerMutex.unlock();
    --waitingForks;
    stepMutex.unlock();
}

// The child has only the thread that forked, so nobody owns the chip or waits for it.
void AfterForkInChild() {
    isOwned = false;
    waitingForks = 1;
    new (&released) std::condition_variable;
    AfterFork();
}

[[maybe_unused]] const int kForkHandlers = pthread_atfork(BeforeFork, AfterFork, AfterForkInChild);

}  // namespace

ExclusiveUse::ExclusiveUse() {
    {
        std::unique_lock lock(ownerMutex);
        while (!released.wait_for(lock, std::chrono::milliseconds(100), [] { return !isOwned; })) {
            ThrowIfInterrupted();
        }
        isOwned = true;
    }
    stepMutex.lock();
}

ExclusiveUse::~ExclusiveUse() {
    stepMutex.unlock();
    const std::lock_guard lock(ownerMutex);
    isOwned = false;
    released.notify_all();
}

void ExclusiveUse::Poll() {
    if (waitingForks > 0) {
        stepMutex.unlock();
        while (waitingForks > 0) {
            std::this_thread::yield();
        }
        stepMutex.lock();
    }
    ThrowIfInterrupted();
}

}  // namespace ascsim

void ascsim_stop_on_interrupt(bool stops) {
    using namespace ascsim;
    struct sigaction action = {};
    sigaction(SIGINT, nullptr, &action);
    const bool isPlainHandler =
        (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
    stopsOnInterrupt = stops;
    wasInterrupted = false;
    if (action.sa_handler == NoteInterrupt) {
        if (!stops) {
            sigaction(SIGINT, &programsAction, nullptr);
        }
    } else if (stops && isPlainHandler) {
        programsAction = action;
        action.sa_handler = NoteInterrupt;
        sigaction(SIGINT, &action, nullptr);
    }
}
