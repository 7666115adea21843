// Modelled time on one core, in cycles. The scalar pipe issues in order; the other three overlap.
#pragma once

#include <algorithm>
#include <array>
#include <deque>

#include "ordering.h"

namespace ascsim {

class Timeline {
public:
    explicit Timeline(size_t runAhead) : runAhead_(runAhead) {}

    double Now() const { return pipes_[0].ready; }
    double Finished(Pipe pipe) const { return pipes_[Index(pipe)].finished; }
    double Busy(Pipe pipe) const { return pipes_[Index(pipe)].busy; }
    double Covered(Pipe pipe) const { return pipes_[Index(pipe)].covered; }

    double AllFinished() const {
        double latest = 0;
        for (const State& pipe : pipes_) {
            latest = std::max(latest, pipe.finished);
        }
        return latest;
    }

    // Queues an instruction that cannot start before `earliest`, and returns its start. Issue stalls
    // while the pipe's queue is full.
    double Enqueue(Pipe pipe, double earliest = 0) {
        State& state = pipes_[Index(pipe)];
        if (pipe != Pipe::kScalar) {
            if (state.starts.size() == runAhead_) {
                Hold(pipes_[0], state.starts.front());
                state.starts.pop_front();
            }
            state.starts.push_back(std::max({earliest, Now(), state.ready}));
        }
        Hold(state, std::max(earliest, Now()));
        return state.ready;
    }

    // The instruction that started at `start` frees the pipe at `free`; its result lands at `landed`.
    void Occupy(Pipe pipe, double start, double free, double landed) {
        State& state = pipes_[Index(pipe)];
        state.busy += std::max(0.0, landed - std::max(start, state.covered));
        state.covered = std::max(state.covered, landed);
        state.finished = std::max(state.finished, landed);
        state.ready = free;
    }

private:
    struct State {
        double ready = 0;     // for the next instruction
        double finished = 0;  // everything queued so far
        double covered = 0;   // the end of the last interval counted in `busy`
        double busy = 0;
        std::deque<double> starts;
    };

    static void Hold(State& state, double until) {
        state.ready = std::max(state.ready, until);
        state.finished = std::max(state.finished, state.ready);
    }

    size_t runAhead_;
    std::array<State, kPipes> pipes_;
};

}  // namespace ascsim
