// Fused attention, softmax(q @ k^T) @ v, computed for one block of queries at a time. The scores
// stay in float32 in the cache, and the backward pass recomputes them, so memory is linear in the
// sequence length rather than quadratic.
#include <numeric>
#include <optional>
#include <utility>

#include "core/parallel.h"
#include "layers/attention_scores.h"
#include "math/gemm/panels.h"

namespace gmp {
namespace {

class Attention : public Layer {
  enum { kQueries, kKeys, kValues, kMasks };
  static constexpr i64 kBlock = 8 * kTileRows;

 public:
  explicit Attention(const Attrs& attrs) : attrs_(attrs) {}

  Shape prepare(const std::vector<Shape>& in) override {
    const Shape &q = in[kQueries], &k = in[kKeys], &v = in[kValues];
    require(q.size() >= 2 && k.size() >= 2 && v.size() >= 2, "an operand is not a matrix");
    heads_ = product(q, 0, q.size() - 2), queries_ = q.rbegin()[1], depth_ = q.back();
    keys_ = k.rbegin()[1], width_ = v.back();
    const auto ending = [](Shape shape, i64 rows, i64 columns) {
      shape.rbegin()[1] = rows, shape.back() = columns;
      return shape;
    };
    require_shape(k, ending(q, keys_, depth_), "the array of keys");
    scores_.emplace(attrs_, ending(q, queries_, keys_), in, kMasks);
    require_shape(v, ending(scores_->shape(), keys_, width_), "the array of values");
    return ending(v, queries_, width_);
  }
  bool keeps_input(size_t) const override { return true; }
  const char* kernel() const override { return kernel_; }

  void forward(const Tensors& in, const Tensor& out) override {
    scores_->bind(in, seed);
    const i64 pieces = count_pieces();
    each_task(
        heads_ * pieces, in[kQueries].dtype, false, [&](i64 task, const Workspace& workspace) {
          const i64 head = task / pieces, key_count = keys_needed(head);
          workspace.keys_transposed.pack(matrix(in[kKeys], head, true), {depth_, 0, key_count});
          workspace.values.pack(matrix(in[kValues], head, false), {key_count, 0, width_});
          each_block(task, pieces, [&](i64 row, i64 rows, i64 n) {
            score(workspace, in[kQueries], workspace.keys_transposed, row, rows, n,
                  workspace.scores.as());
            for (i64 r = 0; r < rows; ++r)
              scores_->forward(row + r, n, workspace.scores.as() + r * padded_stride(keys_),
                               workspace.buffers());
            mix(workspace, workspace.scores.as(), workspace.values, row, rows, n, {out});
          });
        });
  }

  void backward(const Tensors& in, const Tensor&, const Tensor& gradient,
                Gradients& gradients) override {
    scores_->bind(in, seed);
    // The same tensor may be passed as queries, keys and values. For each repeated use, compute the
    // gradient in a temporary and add it afterwards.
    const auto is_repeated = [&](int i) {
      return (i > kQueries && in[i].data == in[kQueries].data) ||
             (i > kKeys && in[i].data == in[kKeys].data);
    };
    Destination destinations[kMasks];
    for (int i = 0; i < kMasks; ++i)
      if (gradients.wanted(i))
        destinations[i] =
            is_repeated(i) ? Destination{Tensor::empty(in[i].shape)} : gradients.destination(i);
    differentiate(in, gradient, destinations[kQueries], destinations[kKeys], destinations[kValues]);
    for (int i = 0; i < kMasks; ++i) {
      const Destination done = std::exchange(destinations[i], {});
      if (done && is_repeated(i)) gradients.give(i, done.tensor);
    }
  }

 private:
  void differentiate(const Tensors& in, const Tensor& gradient, const Destination& dq,
                     const Destination& dk, const Destination& dv) {
    const i64 pieces = count_pieces(), key_floats = keys_ * padded(depth_);
    const i64 floats = key_floats + keys_ * padded(width_);
    const Scratch sums(floats, pieces > 1 ? heads_ * pieces : 0);
    MergeTree merges(pieces, heads_);
    each_task(heads_ * pieces, in[kQueries].dtype, true, [&](i64 task, const Workspace& workspace) {
      const i64 head = task / pieces, key_count = keys_needed(head), stride = padded_stride(keys_);
      float *weights = workspace.scores.as(), *score_gradients = weights + kBlock * stride;
      float* own = pieces > 1 ? sums[task] : thread_memory(floats);
      std::fill_n(own, floats, 0.f);
      workspace.keys_transposed.pack(matrix(in[kKeys], head, true), {depth_, 0, key_count});
      workspace.values.pack(matrix(in[kValues], head, true), {width_, 0, key_count});
      if (dq) workspace.keys.pack(matrix(in[kKeys], head, false), {key_count, 0, depth_});
      each_block(task, pieces, [&](i64 row, i64 rows, i64 n) {
        score(workspace, in[kQueries], workspace.keys_transposed, row, rows, n, weights);
        score(workspace, gradient, workspace.values, row, rows, n, score_gradients);
        for (i64 r = 0; r < rows; ++r)
          scores_->backward(row + r, n, weights + r * stride, score_gradients + r * stride,
                            workspace.buffers());
        if (dq) mix(workspace, score_gradients, workspace.keys, row, rows, n, dq);
        if (dk) gather(workspace, score_gradients, in[kQueries], row, rows, n, own);
        if (dv) gather(workspace, weights, gradient, row, rows, n, own + key_floats);
      });
      const i64 first = head * pieces;
      const auto add = [&](i64 a, i64 b) { add_padded(sums[first + a], sums[first + b], floats); };
      if (!merges.finish(task - first, add, head)) return;
      const float* total = pieces > 1 ? sums[first] : own;
      write_rows(dk, head * keys_, keys_, total);
      write_rows(dv, head * keys_, keys_, total + key_floats);
    });
  }

  // One thread's packed operands and scratch buffers.
  struct Workspace {
    Panels keys_transposed, keys, values, block;
    Tensor scores, narrow, pairs, rows;

    AttentionScores::Buffers buffers() const { return {rows.as(), rows.as() + rows.shape[1]}; }
  };

  Workspace make_workspace(int dtype, bool is_backward) const {
    const i64 widest = std::max(depth_, width_), extent = std::max(keys_, widest);
    const Panels keys(depth_, keys_, dtype);
    const i64 pairs = std::max(keys.left_floats(kBlock, extent), keys.left_floats(keys_, kBlock));
    return {keys,
            {is_backward * keys_, depth_, dtype},
            is_backward ? Panels(width_, keys_, dtype) : Panels(keys_, width_, dtype),
            {is_backward * kBlock, widest, dtype},
            Tensor::empty({1 + is_backward, kBlock, padded_stride(keys_)}),
            Tensor::empty({kBlock, padded_stride(widest)}),
            Tensor::empty({pairs}),
            Tensor::zeros({2, padded_stride(keys_)})};
  }

  // Calls f(task, workspace) in parallel. A thread makes its workspace when it takes its first
  // task.
  template <class F>
  void each_task(i64 count, int dtype, bool is_backward, F&& f) {
    kernel_ = Panels(0, 0, dtype).kernel();
    share_tasks(count, [&](Tasks& tasks, i64 thread) {
      std::optional<Workspace> workspace;
      for (i64 task; (task = tasks.take(thread)) >= 0; f(task, *workspace))
        if (!workspace) workspace = make_workspace(dtype, is_backward);
    });
  }

  // The number of tasks into which each attention head's queries are split. It exceeds 1 only if
  // there are too few heads to balance the threads.
  i64 count_pieces() const {
    const i64 threads = thread_count(), blocks = ceil_div(queries_, kBlock);
    if (heads_ % threads == 0 || heads_ >= 4 * threads) return 1;
    return std::clamp<i64>(threads / std::gcd(heads_, threads), 1, std::max<i64>(blocks, 1));
  }

  i64 keys_needed(i64 head) const {
    return queries_ ? scores_->key_count(head * queries_, queries_) : 0;
  }

  // Splits a task's queries into blocks. Calls f(first row, counted over all heads; number of rows;
  // number of keys that those rows attend to) for each.
  template <class F>
  void each_block(i64 task, i64 pieces, F&& f) const {
    const i64 piece = task % pieces, first = task / pieces * queries_;
    const i64 begin = queries_ * piece / pieces, count = queries_ * (piece + 1) / pieces - begin;
    for (i64 block = 0, blocks = ceil_div(count, kBlock); block < blocks; ++block) {
      const i64 skipped = count * block / blocks, rows = count * (block + 1) / blocks - skipped;
      f(first + begin + skipped, rows, scores_->key_count(first + begin + skipped, rows));
    }
  }

  Panels::Source matrix(const Tensor& tensor, i64 head, bool transposed) const {
    return {tensor, head * keys_ * tensor.shape.back(), tensor.shape.back(), transposed};
  }
  static i64 padded(i64 columns) { return round_up(columns, kLanes); }

  // In the next three functions, `block` is a float32 matrix with one row per query and one column
  // per key. This one computes block = x[row : row + rows] @ panels.
  void score(const Workspace& workspace, const Tensor& x, const Panels& panels, i64 row, i64 rows,
             i64 n, float* block) const {
    const i64 terms = x.shape.back();
    x.read_rows(row * terms, terms, rows, terms, workspace.narrow.as(), padded_stride(terms));
    const auto left = panels.left({workspace.narrow.as(), padded_stride(terms), 1}, rows, terms,
                                  workspace.pairs.as());
    panels.multiply(rows, left, {terms, 0, n}, block, padded_stride(keys_), false);
  }
  // Computes to[row : row + rows] = block @ panels.
  void mix(const Workspace& workspace, const float* block, const Panels& panels, i64 row, i64 rows,
           i64 n, const Destination& to) const {
    const i64 columns = to.tensor.shape.back();
    const auto left = panels.left({block, padded_stride(keys_), 1}, rows, n, workspace.pairs.as());
    panels.multiply(rows, left, {n, 0, columns}, workspace.narrow.as(), padded(columns), false);
    write_rows(to, row, rows, workspace.narrow.as());
  }
  // Computes sums += block^T @ x[row : row + rows].
  void gather(const Workspace& workspace, const float* block, const Tensor& x, i64 row, i64 rows,
              i64 n, float* sums) const {
    const i64 columns = x.shape.back();
    workspace.block.pack({x, row * columns, columns, false}, {rows, 0, columns});
    const auto left =
        workspace.block.left({block, 1, padded_stride(keys_)}, n, rows, workspace.pairs.as());
    // Process a limited range of keys at a time, so that their columns of `block` stay in the L1
    // cache for the whole matmul.
    for (i64 key = 0; key < n; key += 2 * kBlock)
      workspace.block.multiply(std::min(2 * kBlock, n - key),
                               {left.values + key, 1, left.column_stride}, {rows, 0, columns},
                               sums + key * padded(columns), padded(columns), true);
  }
  static void write_rows(const Destination& to, i64 row, i64 rows, const float* values) {
    if (!to) return;
    const i64 columns = to.tensor.shape.back();
    to.tensor.write_rows(row * columns, columns, rows, columns, values, padded(columns), to.add);
  }

  const Attrs& attrs_;
  i64 heads_ = 0, queries_ = 0, keys_ = 0, depth_ = 0, width_ = 0;
  std::optional<AttentionScores> scores_;
  const char* kernel_ = "";
};

const Register<Attention> attention(
    "attention",
    {.inputs = "queries:own keys:own values:own masks:index*",
     .attrs = "stage# axis# shape# reverse# lengths# scale# shift# divisor# rate# multiply# "
              "subtract# broadcast# value# where#",
     .traits = "half random"});

}  // namespace
}  // namespace gmp
