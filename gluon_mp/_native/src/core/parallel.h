// Parallel loops, on OpenMP's threads and with the thread count that MXNet sets. No result depends
// on which thread runs which task, so results are bit-identical for a fixed thread count.
#pragma once

#include <algorithm>
#include <atomic>

#include "core/tensor.h"

namespace gmp {

// Sets the CPU to flush denormals to zero while this object lives. Small gradients often become
// denormal, and on some CPUs each denormal operation takes about a hundred cycles.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
};

i64 thread_count();

// While this object lives, the calling thread's parallel loops share one OpenMP region, in which
// the workers wait by our rules rather than libgomp's. See parallel.cc.
class TeamScope {
 public:
  TeamScope();
  ~TeamScope();
  TeamScope(const TeamScope&) = delete;
};
// Hands the workers back to OpenMP until our next loop. Call it before a library that uses OpenMP.
void release_team();

// Uninitialized scratch memory that belongs to the calling thread, so it is likely to be in that
// core's cache. It is valid until the thread's next call, and is freed with the `TeamScope`.
float* thread_memory(i64 floats);

// A work-stealing queue of numbered tasks. Each thread first takes tasks from its own contiguous
// range, which in consecutive layers tends to cover data already in its cache, and then steals from
// other threads.
class Tasks {
 public:
  Tasks(i64 count, i64 threads, bool is_rehearsed);
  // Claims and returns the next task for this thread, or -1 if none remain.
  i64 take(i64 thread);
  // Returns the next task in this thread's own range without claiming it, or -1. Another thread may
  // still steal it.
  i64 peek(i64 thread) const {
    const i64 task = ranges_[thread].next;
    return task < ranges_[thread].end ? task : -1;
  }

 private:
  struct alignas(64) Range {
    std::atomic<i64> next;
    i64 end;
  };
  std::vector<Range> ranges_;
  bool is_rehearsed_, is_in_task_ = false;
};

// Creates a queue of `count` tasks, and calls f(queue, thread index) on up to `count` threads. f
// must take tasks until none remain. If it throws on any thread, so does this function.
void run_tasks(i64 count, const std::function<void(Tasks&, i64)>& f);

// Like `run_tasks`, with denormals flushed.
template <class F>
void share_tasks(i64 count, F&& f) {
  run_tasks(count, [&f](Tasks& tasks, i64 thread) {
    FlushDenormals flush;
    f(tasks, thread);
  });
}

// Calls f(task, thread index) in parallel for each task in [0, n).
template <class F>
void parallel_tasks(i64 n, F&& f) {
  if (n == 1) {
    FlushDenormals flush;
    return f(i64{0}, i64{0});
  }
  share_tasks(n, [&](Tasks& tasks, i64 thread) {
    for (i64 task; (task = tasks.take(thread)) >= 0;) f(task, thread);
  });
}

// The number of threads worth using for n items of `cost` elements each. Each thread gets at least
// 16,384 elements.
inline i64 part_count(i64 n, i64 cost) {
  const i64 most = std::min(n, n * cost / 16384);
  return most > 1 ? std::min(thread_count(), most) : 1;
}

// Splits [0, n) into `part_count(n, cost)` contiguous ranges, and calls f(begin, end, range index)
// for each in parallel.
template <class F>
void parallel_parts(i64 n, i64 cost, F&& f) {
  const i64 parts = part_count(n, cost);
  parallel_tasks(parts, [&](i64 part, i64) { f(n * part / parts, n * (part + 1) / parts, part); });
}

// Splits [0, n) into chunks of at most kChunk elements, and calls f(offset, count) for each in
// parallel.
template <class F>
void parallel_chunks(i64 n, F&& f) {
  parallel_parts(ceil_div(n, kChunk), kChunk, [&](i64 begin, i64 end, i64) {
    for (i64 at = begin * kChunk; at < end * kChunk; at += kChunk) f(at, std::min(kChunk, n - at));
  });
}

// `count` separate, uninitialized float32 buffers: by default one for each thread.
class Scratch {
 public:
  explicit Scratch(i64 floats, i64 count = thread_count())
      : stride_(round_up(floats, 16) + 16), all_(Tensor::empty({count, stride_})) {}
  float* operator[](i64 index) const { return all_.as() + index * stride_; }

 private:
  i64 stride_;
  Tensor all_;
};

// Adds up the partial results of tasks inside their parallel loop, in a fixed binary tree. Of two
// siblings, the one that finishes last does their addition, so no thread waits, and the order of
// the additions does not depend on timing.
class MergeTree {
 public:
  // Serves `trees` separate sums, of `parts` parts each.
  explicit MergeTree(i64 parts, i64 trees = 1) : parts_(parts), arrivals_(trees * (parts - 1)) {}

  // Call it when `part` is complete. It calls add(a, b) to add part b to part a. Returns true to
  // exactly one caller, once part 0 holds the total.
  template <class Add>
  bool finish(i64 part, Add&& add, i64 tree = 0) {
    for (i64 width = 1; width < parts_; width *= 2) {
      const i64 left = part & -(2 * width), right = left + width;
      if (right >= parts_) continue;
      if (!arrivals_[tree * (parts_ - 1) + right - 1].exchange(true)) return false;
      add(left, right);
    }
    return true;
  }

 private:
  i64 parts_;
  std::vector<std::atomic<bool>> arrivals_;
};

// to[i] += from[i] for n values. Both arrays must be padded to a multiple of the SIMD width.
template <class T>
void add_padded(T* to, const T* from, i64 n) {
  const i64 padded = round_up(n, kLanes);
#pragma omp simd
  for (i64 i = 0; i < padded; ++i) to[i] += from[i];
}

// Like `parallel_parts`, for a loop that accumulates into `length` sums of type T. It calls
// f(begin, end, range index, sums) with each range's own zeroed sums, and returns their totals.
template <class T = float, class F>
std::shared_ptr<T[]> parallel_sums(i64 n, i64 cost, i64 length, F&& f) {
  const i64 parts = part_count(n, cost), stride = round_up(length, 16) + 16;
  const std::shared_ptr<char> memory = allocate(parts * stride * sizeof(T));
  T* const sums = reinterpret_cast<T*>(memory.get());
  MergeTree tree(parts);
  parallel_parts(n, cost, [&](i64 begin, i64 end, i64 part) {
    std::fill_n(sums + part * stride, stride, T{});
    f(begin, end, part, sums + part * stride);
    tree.finish(part,
                [&](i64 a, i64 b) { add_padded(sums + a * stride, sums + b * stride, length); });
  });
  return {memory, sums};
}

}  // namespace gmp
