// How the core's threads wait for work.
//
// An OpenMP region for each loop would wake every thread and wait for every thread. On shared cores
// that means waiting, at each of a step's hundreds of loops, for a thread that is not running,
// while the others spin. A thread pool of our own would compete with OpenMP's spinning workers,
// which MXNet and oneDNN use. So we borrow those workers: one region stays open for a whole pass,
// and inside it
//
// - a loop invites only as many workers as it has tasks;
// - a loop ends when its tasks are done, even if an invited worker never came;
// - a waiting thread offers its CPU to other processes as it spins, and soon sleeps.
#include "core/parallel.h"

#include <linux/futex.h>
#include <omp.h>
#include <sched.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <exception>
#include <utility>

#include "core/trace.h"

// The two halves of `#pragma omp parallel`, from libgomp's ABI. The caller of the first becomes
// thread 0, and does not run `body`.
extern "C" void GOMP_parallel_start(void (*body)(void*), void* data, unsigned threads);
extern "C" void GOMP_parallel_end();

namespace gmp {
namespace {

// How many times a thread checks for work before it sleeps. OpenMP's variables override it.
double spin_count() {
  static const double count = [] {
    const auto is = [](const char* text, const char* word) {
      return text && !strncasecmp(text, word, std::strlen(word));
    };
    if (const char* text = std::getenv("GOMP_SPINCOUNT")) {
      char* suffix;
      const double number = std::strtod(text, &suffix);  // also reads "infinite"
      const double unit = is(suffix, "k")   ? 1e3
                          : is(suffix, "m") ? 1e6
                          : is(suffix, "g") ? 1e9
                          : is(suffix, "t") ? 1e12
                                            : 1;
      if (suffix != text) return number * unit;
    }
    const char* policy = std::getenv("OMP_WAIT_POLICY");
    return is(policy, "passive") ? 0 : is(policy, "active") ? HUGE_VAL : 10'000;
  }();
  return count;
}

// The state of one worker. The worker and the team's leader each wait for the other to change it.
class alignas(64) Worker {
 public:
  enum State { kIdle, kInvited, kWorking, kDismissed };

  void set(State state) { state_ = state, wake(); }
  bool change(State from, State to) {
    int expected = from;
    return state_.compare_exchange_strong(expected, to);
  }
  // Waits until the state is not `state`, and returns the new one.
  State wait_while(State state) {
    constexpr i64 kSpinsPerYield = 64;
    const double most = spin_count();
    for (i64 spins = 1;; ++spins) {
      if (const int now = state_; now != state) return State(now);
      if (spins <= most) {
        spins % kSpinsPerYield ? _mm_pause() : void(sched_yield());
      } else {
        ++sleepers_;
        syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, state, nullptr);
        --sleepers_, spins = 0;
      }
    }
  }

 private:
  void wake() {
    if (sleepers_) syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 2);
  }

  std::atomic<int> state_{kIdle}, sleepers_{0};
};

class Team;

struct ThreadState {
  Team* team = nullptr;  // the team that this thread leads, once a loop has needed one
  i64 team_size = 0;     // the size of the team that this thread is in, or 0
  int scopes = 0;
  bool is_in_loop = false;
  std::shared_ptr<char> memory;
  i64 memory_floats = 0;

  void free_memory() { memory.reset(), memory_floats = 0; }
};
thread_local ThreadState this_thread;

class Team {
 public:
  explicit Team(i64 size) : workers_(size) {
    GOMP_parallel_start([](void* team) { static_cast<Team*>(team)->serve(); }, this, size);
    this_thread.team_size = size;
  }
  ~Team() {
    for (Worker& worker : workers_) worker.set(Worker::kDismissed);
    GOMP_parallel_end();
    this_thread.team_size = 0;
  }

  void run(Tasks& tasks, i64 threads, const std::function<void(Tasks&, i64)>& f) {
    tasks_ = &tasks, loop_ = &f;
    for (i64 i = 1; i < threads; ++i) workers_[i].set(Worker::kInvited);
    work(0);
    // Every task has been taken, so a worker that has not started is no longer needed.
    for (i64 i = 1; i < threads; ++i)
      if (!workers_[i].change(Worker::kInvited, Worker::kIdle))
        workers_[i].wait_while(Worker::kWorking);
    if (has_failed_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  void serve() {
    const i64 thread = omp_get_thread_num();
    Worker& self = workers_[thread];
    this_thread.team_size = workers_.size(), this_thread.is_in_loop = true;
    while (self.wait_while(Worker::kIdle) != Worker::kDismissed)
      if (self.change(Worker::kInvited, Worker::kWorking)) work(thread), self.set(Worker::kIdle);
    this_thread = {};
  }
  void work(i64 thread) {
    try {
      (*loop_)(*tasks_, thread);
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  std::vector<Worker> workers_;  // the first stands for the leader, and is unused
  Tasks* tasks_ = nullptr;
  const std::function<void(Tasks&, i64)>* loop_ = nullptr;
  std::atomic<bool> has_failed_{false};
  std::exception_ptr error_;
};

// Marks the calling thread as inside a loop, where further loops run serially.
struct InLoop {
  const bool is_nested = std::exchange(this_thread.is_in_loop, true);
  ~InLoop() { this_thread.is_in_loop = is_nested; }
};

}  // namespace

i64 thread_count() {
  if (rehearsed_threads) return rehearsed_threads;
  return this_thread.team_size ? this_thread.team_size : omp_get_max_threads();
}

TeamScope::TeamScope() { ++this_thread.scopes; }
TeamScope::~TeamScope() {
  if (--this_thread.scopes == 0 && !this_thread.is_in_loop)
    release_team(), this_thread.free_memory();
}

void release_team() {
  if (!this_thread.is_in_loop) delete std::exchange(this_thread.team, nullptr);
}

float* thread_memory(i64 floats) {
  ThreadState& self = this_thread;
  if (floats > self.memory_floats) {
    self.free_memory();
    self.memory = allocate(floats * sizeof(float)), self.memory_floats = floats;
  }
  return reinterpret_cast<float*>(self.memory.get());
}

Tasks::Tasks(i64 count, i64 threads, bool is_rehearsed)
    : ranges_(threads), is_rehearsed_(is_rehearsed) {
  for (i64 i = 0; i < threads; ++i) {
    ranges_[i].next.store(ceil_div(count * i, threads), std::memory_order_relaxed);
    ranges_[i].end = ceil_div(count * (i + 1), threads);
  }
}

i64 Tasks::take(i64 thread) {
  if (is_rehearsed_) {
    if (is_in_task_) note_event(Event::kTaskEnds);
    return (is_in_task_ = peek(thread) >= 0) ? ranges_[thread].next++ : -1;
  }
  for (size_t i = 0, at = thread; i < ranges_.size();
       ++i, at = at + 1 < ranges_.size() ? at + 1 : 0) {
    Range& range = ranges_[at];
    if (range.next < range.end)
      if (const i64 task = range.next++; task < range.end) return task;
  }
  return -1;
}

void run_tasks(i64 count, const std::function<void(Tasks&, i64)>& f) {
  const TeamScope scope;
  const InLoop loop;
  const i64 threads = loop.is_nested ? 1 : std::clamp<i64>(count, 1, thread_count());
  const bool is_rehearsed = rehearsed_threads && !loop.is_nested;
  Tasks tasks(count, threads, is_rehearsed);
  if (is_rehearsed) note_event(Event::kLoopStarts);
  if (is_rehearsed || threads == 1) {
    for (i64 thread = 0; thread < threads; ++thread) f(tasks, thread);
    return;
  }
  if (!this_thread.team) this_thread.team = new Team(thread_count());
  this_thread.team->run(tasks, threads, f);
}

}  // namespace gmp
