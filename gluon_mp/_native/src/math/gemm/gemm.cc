#include "math/gemm/gemm.h"

#include <optional>

#include "core/parallel.h"
#include "math/gemm/arithmetic.h"
#include "math/partition.h"

namespace gmp {
namespace {

// One iteration of the blocked GEMM: a block of the output, and the range of the k axis to
// accumulate into it.
struct Step {
  i64 task;
  Block c;
  i64 term, terms;
  bool is_first, is_last;  // whether this is the first or the last step of its task
};

// Divides a GEMM into tasks for the threads. A task is one block of the output, or with split-k a
// part of that block's k axis. Each task is further divided along k into steps that fit the cache.
class Split {
 public:
  Split(ProductShape shape, BlockSize most) : s_(shape) {
    const auto [batch, m, n, k] = shape;
    Triple parts{ceil_div(n, most.columns), 1, ceil_div(m, most.rows)};
    if (batch * m * n * k >= 1 << 19) {
      const Triple finest{ceil_div(n, kPairLanes), ceil_div(k, 2 * kPairLanes),
                          ceil_div(m, kTileRows)};
      const auto time = [this](const Triple& parts) { return task_time(parts); };
      parts =
          partition("gemm", {batch, m, n, k, most.rows, most.columns}, {batch, parts, finest, time})
              .parts;
    }
    columns = columns_of(parts[0]), k_splits = parts[1], rows = rows_of(parts[2]);
    down_ = ceil_div(m, rows), across_ = ceil_div(n, columns);
    const i64 terms = std::max<i64>(ceil_div(k, k_splits), 1);
    depth = round_up(ceil_div(terms, ceil_div(terms, most.depth)), kPairLanes);
  }

  BlockSize size() const { return {rows, columns, depth}; }
  i64 blocks() const { return s_.batch * down_ * across_; }
  i64 row_blocks() const { return down_; }
  i64 tasks() const { return blocks() * k_splits; }
  Block block(i64 index) const {
    const i64 row = index / across_ % down_ * rows, column = index % across_ * columns;
    return {index / (across_ * down_), row, std::min(rows, s_.m - row), column,
            std::min(columns, s_.n - column)};
  }
  // The step of `task` that starts after `done` elements of the task's k range.
  Step step(i64 task, i64 done = 0) const {
    const i64 term = first_term(task % k_splits) + done,
              left = first_term(task % k_splits + 1) - term;
    return {task, block(task / k_splits), term, std::min(left, depth), !done, left <= depth};
  }
  Step after(const Step& s) const {
    return step(s.task, s.term + s.terms - first_term(s.task % k_splits));
  }

  i64 rows, columns, depth, k_splits = 1;

 private:
  i64 rows_of(i64 parts) const {
    const i64 even = ceil_div(s_.m, parts);
    return parts > 2 && even > 8 * kTileRows ? round_up(even, kTileRows) : even;
  }
  i64 columns_of(i64 parts) const {
    return round_up(ceil_div(s_.n, parts), s_.n > parts * kTileColumns ? kTileColumns : kPairLanes);
  }
  // In multiply-adds. A task also copies its part of each operand, writes its result, and with
  // split-k adds partial results up a tree.
  double task_time(const Triple& parts) const {
    constexpr double kRead = 12, kWrite = 12, kMerge = 12, kStart = 30'000;
    const double m = rows_of(parts[2]), k = ceil_div(s_.k, parts[1]);
    const double n = std::min(columns_of(parts[0]), round_up(s_.n, kLanes));
    const double narrow_tiles = n < std::min(kTileColumns, s_.n) ? 1.15 : 1;
    return m * n * k * narrow_tiles + kRead * k * (m + n) +
           (kWrite + kMerge * std::log2(parts[1])) * m * n + kStart;
  }

  // Where a split of the k axis starts. The index is even, because bfloat16 kernels consume k in
  // pairs.
  i64 first_term(i64 k_split) const {
    return std::min(s_.k, round_up(s_.k * k_split / k_splits, 2));
  }

  ProductShape s_;
  i64 down_, across_;
};

template <class Arithmetic>
class Product {
 public:
  Product(ProductShape shape, const Operand& a, const Operand& b, const Operand& c,
          const Epilogue& epilogue)
      : a_(a),
        b_(b),
        c_(c),
        epilogue_(epilogue),
        split_(shape, Arithmetic::largest(a.transposed)),
        partial_(split_.k_splits > 1),
        // If one step covers all of k, every strip reuses the same small accumulator buffer, which
        // then stays in cache.
        is_single_step_(!partial_ && shape.k <= split_.depth),
        stride_(padded_stride(is_single_step_ ? std::min(kStrip, split_.columns) : split_.columns)),
        partial_sums_(split_.rows * stride_, partial_ ? split_.tasks() : 0),
        merges_(split_.k_splits, split_.blocks()),
        channel_sums_(c.sums && c.sums->start(c.tensor, split_.row_blocks(), split_.rows)
                          ? c.sums
                          : nullptr) {}

  void run() {
    share_tasks(split_.tasks(), [&](Tasks& tasks, i64 thread) {
      for (i64 task = tasks.take(thread); task >= 0;) task = work(task, tasks, thread);
    });
  }

 private:
  static Block left_of(const Step& s) { return {s.c.batch, s.c.row, s.c.rows, s.term, s.terms}; }
  static Block strip_of(const Step& s, i64 at, i64 row, i64 rows) {
    return {s.c.batch, row, rows, s.c.column + at, std::min(kStrip, s.c.columns - at)};
  }
  static Block right_of(const Step& s, i64 at) { return strip_of(s, at, s.term, s.terms); }
  static Block result_of(const Step& s, i64 at) { return strip_of(s, at, s.c.row, s.c.rows); }

  bool writes(const Step& step) const { return step.is_last && !partial_; }
  void list_result(const LocatedBlock& c, PrefetchList& lines) const {
    c.list(lines);
    const Tensor& addend = epilogue_.addend;
    if (addend && addend.data != c_.tensor.data) c.list(lines, addend);
    if (channel_sums_ && channel_sums_->also_read) c.list(lines, channel_sums_->also_read);
  }
  void sum_channels(const Block& b) const {
    if (!channel_sums_) return;
    const i64 stride = c_.tensor.shape.back();
    channel_sums_->add(b.row / split_.rows,
                       {b.row * stride + b.column, b.column, b.columns, b.rows, stride});
  }

  std::optional<Step> after(const Step& step, const Tasks& tasks, i64 thread) const {
    if (!step.is_last) return split_.after(step);
    const i64 task = tasks.peek(thread);
    return task < 0 ? std::nullopt : std::optional(split_.step(task));
  }

  // Runs `task`, and continues with this thread's next tasks for as long as they are the ones that
  // it prefetched for. Returns the first other task that it takes, not yet run, or -1 if none
  // remain.
  i64 work(i64 task, Tasks& tasks, i64 thread) {
    const i64 packed = round_up(Arithmetic::floats(split_.size()), 16);
    float* const memory = thread_memory(packed + (partial_ ? 0 : split_.rows * stride_ + 16));
    Arithmetic arithmetic(split_.size(), memory);
    LocatedBlock a{a_}, b{b_}, c{c_}, next_c{c_};
    thread_local PrefetchList lists[2];  // reused, since growing them would slow a short task
    auto& [next_block, ahead] = lists;
    std::optional<Step> next = split_.step(task);
    a.locate(left_of(*next)), b.locate(right_of(*next, 0));
    for (;;) {
      const Step step = *next;
      arithmetic.read_left(a);
      next_block.clear();
      if ((next = after(step, tasks, thread))) a.locate(left_of(*next)), a.list(next_block);
      const i64 strips = ceil_div(step.c.columns, kStrip);
      for (i64 strip = 0, at = 0; strip < strips; ++strip, at += kStrip) {
        const Block out = result_of(step, at);
        arithmetic.read_right(b);
        ahead.clear();
        if (strip + 1 < strips || next) {
          const Step& coming = strip + 1 < strips ? step : *next;
          const i64 coming_at = strip + 1 < strips ? at + kStrip : 0;
          // Kernels that store each tile straight to the output need the output's cache lines
          // early, so prefetch those one strip ahead.
          if (Arithmetic::kWritesEachTile && writes(coming))
            next_c.locate(result_of(coming, coming_at)), list_result(next_c, ahead);
          b.locate(right_of(coming, coming_at)), b.list(ahead);
        }
        ahead.add(next_block.part(strip, strips));
        if (writes(step)) c.locate(out);
        if (writes(step) && !Arithmetic::kWritesEachTile) list_result(c, ahead);
        float* sums =
            (partial_ ? partial_sums_[step.task] : memory + packed) + (is_single_step_ ? 0 : at);
        arithmetic.multiply(out.rows, out.columns, step.terms,
                            {sums, stride_, !step.is_first, writes(step) ? &c : nullptr, epilogue_},
                            ahead.part());
        if (writes(step)) sum_channels(out);
      }
      if (step.is_last && partial_) merge(step);
      if (step.is_last)
        if (task = tasks.take(thread); !next || task != next->task) return task;
    }
  }

  // Adds a finished task's sums to those of the block's other tasks. The last to finish writes it.
  void merge(const Step& step) {
    const i64 block = step.task / split_.k_splits, first = block * split_.k_splits;
    const auto add = [&](i64 a, i64 b) {
      add_padded(partial_sums_[first + a], partial_sums_[first + b], step.c.rows * stride_);
    };
    if (!merges_.finish(step.task - first, add, block)) return;
    LocatedBlock c{c_};
    c.locate(step.c);
    c.write(partial_sums_[first], stride_, epilogue_);
    sum_channels(step.c);
  }

  const Operand &a_, &b_, &c_;
  const Epilogue& epilogue_;
  const Split split_;
  const bool partial_, is_single_step_;
  const i64 stride_;
  const Scratch partial_sums_;
  MergeTree merges_;
  ChannelSums* const channel_sums_;
};

}  // namespace

Operand in_strips(const Tensor& panels) {
  const auto locate = [terms = panels.shape[0]](const Block& b, Pieces& pieces) {
    const i64 within = b.column % kStrip, start = (b.column - within) * terms + b.row * kStrip;
    pieces.push_back({0, b.rows, 0, kStrip, start + 2 * within, kStrip});
  };
  return {panels, locate, false, true};
}

void gemm(ProductShape shape, const Operand& a, const Operand& b, const Operand& c,
          const Epilogue& epilogue, [[maybe_unused]] int arithmetic) {
  if (shape.batch * shape.m * shape.n == 0) return;
  if constexpr (kHasPairs)
    if (arithmetic == kBF16 && a.tensor.dtype == kBF16 && b.tensor.dtype == kBF16 &&
        c.tensor.dtype != kF16)
      return Product<Paired>(shape, a, b, c, epilogue).run();
  Product<Widened>(shape, a, b, c, epilogue).run();
}

}  // namespace gmp
