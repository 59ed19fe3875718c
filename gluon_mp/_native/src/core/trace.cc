#include "core/trace.h"

#include <time.h>

#include <charconv>
#include <mutex>
#include <utility>

namespace gmp {
namespace {

std::atomic<bool> tracing{false};
std::mutex mutex;
std::string& lines = *new std::string;

}  // namespace

std::atomic<i64> rehearsed_threads{0};

void note_event(Event event) {
  thread_local i64 previous = 0;
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  const i64 now = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  char line[24] = {'\n', char(event)};
  char* end = std::to_chars(line + 2, std::end(line), now - std::exchange(previous, now)).ptr;
  std::lock_guard lock(mutex);
  lines.append(line, end);
}

Timer::Timer(const Instruction& instruction, const Operation& layer, const char* pass)
    : instruction_(instruction), layer_(layer), pass_(pass) {
  if (rehearsed_threads) note_event(Event::kLayerStarts);
  if (tracing) start_ = std::chrono::steady_clock::now();
}

Timer::~Timer() {
  if (rehearsed_threads) {
    note_event(Event::kLayerEnds);
    std::lock_guard lock(mutex);
    for (const char* word :
         {instruction_.op.c_str(), layer_.kernel(), pass_, instruction_.name.c_str()})
      (lines += '\t') += word;
  }
  if (!tracing) return;
  const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - start_;
  std::lock_guard lock(mutex);
  lines += instruction_.name + '\t' + instruction_.op + '\t' + layer_.kernel() + '\t' + pass_ +
           '\t' + std::to_string(time.count()) + '\t' + layer_.reason() + '\n';
}

GMP_EXPORT void gmp_start_trace() {
  std::lock_guard lock(mutex);
  lines.clear();
  tracing = true;
}

// Stops tracing. Returns one tab-separated line per layer that ran: its name, operator, kernel,
// pass (forward or backward), nanoseconds, and the reason for its kernel.
GMP_EXPORT const char* gmp_stop_trace() {
  tracing = false;
  return lines.c_str();
}

// Starts a rehearsal for a number of threads. No operator may be running.
GMP_EXPORT void gmp_start_rehearsal(int threads) {
  lines.clear();
  for (int i = 0; i < 32; ++i) note_event(Event::kNothing);
  rehearsed_threads = threads;
}

// Returns one line per event: its letter and its nanoseconds. The end of a layer also has, after
// tabs, the layer's operator, kernel, pass and name.
GMP_EXPORT const char* gmp_stop_rehearsal() {
  rehearsed_threads = 0;
  return lines.c_str();
}

}  // namespace gmp
