// One launch runs at a time. Holding the chip must not keep the process from forking or being interrupted.
#pragma once

namespace ascsim {

class ExclusiveUse {
public:
    // Waits for the chip. This and Poll throw std::runtime_error after a SIGINT, if the thread has asked for
    // that with ascsim_stop_on_interrupt.
    ExclusiveUse();
    ExclusiveUse(const ExclusiveUse&) = delete;
    ExclusiveUse& operator=(const ExclusiveUse&) = delete;
    ~ExclusiveUse();

    // For the holder to call often, where the simulator's shared state is whole. Lets a waiting fork go
    // ahead.
    static void Poll();
};

}  // namespace ascsim
