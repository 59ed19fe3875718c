// Records each layer's kernel and run time for `amp.explain`, and each task's time for
// benchmarks/many_cores.py.
#pragma once

#include <atomic>
#include <chrono>

#include "core/program.h"

namespace gmp {

// In a rehearsal, loops are cut as for this many threads, but run on the calling thread, so that
// each task can be timed. 0 if there is none.
extern std::atomic<i64> rehearsed_threads;

enum class Event : char {
  kNothing = 'N',  // measures what noting an event costs
  kLayerStarts = 'B',
  kLayerEnds = 'E',
  kLoopStarts = 'L',
  kTaskEnds = 'T',
};
// Records an event of a rehearsal, with this thread's CPU time since its previous one.
void note_event(Event event);

class Timer {
 public:
  Timer(const Instruction& instruction, const Operation& layer, const char* pass);
  ~Timer();

 private:
  const Instruction& instruction_;
  const Operation& layer_;
  const char* pass_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace gmp
