// Helpers for per-channel operations, such as scaling each channel or summing it.
#pragma once

#include <array>

#include "core/layer.h"
#include "core/parallel.h"

namespace gmp {

// Zeroes all but the first `n` elements of a Pair that was loaded from an array of T.
template <class T>
GMP_INLINE Pair masked(Pair v, i64 n) {
  if (n >= kPairLanes) return v;
  float lanes[kPairLanes] = {};
  for (i64 i = 0; i < n; ++i) lanes[paired<T>(i)] = 1;
  return v * load_pair(lanes);
}

// Loops over a channels-last tensor in rows of several pixels each, so that SIMD vectors are full
// even when there are few channels.
template <class T>
class ChannelRows {
 public:
  using Element = T;

  explicit ChannelRows(const Shape& shape) : channels_(shape.back()), size_(product(shape)) {
    length_ = std::max<i64>(channels_, 1);
    while (length_ < 512 || (length_ % kPairLanes && length_ < 2 * kChunk)) length_ *= 2;
    rows_ = ceil_div(size_, length_), padded_ = round_up(length_, kPairLanes);
  }

  // Builds a row of per-channel coefficients: value(channel), repeated for each pixel of a row, in
  // the element order of `load_pair`.
  template <class F>
  std::vector<float> repeat(F&& value) const {
    std::vector<float> row(padded_);
    for (i64 c = 0; c < channels_; ++c) row[c] = value(c);
    for (i64 done = channels_; channels_ && done < length_; done *= 2)
      std::copy_n(row.begin(), done, row.begin() + done);
    // The elements that go to the first vector of a Pair, and those that go to the second.
    Ints sources[2] = {};
    for (int i = 0; i < kPairLanes; ++i) sources[paired<T>(i) / kLanes][paired<T>(i) % kLanes] = i;
    for (i64 at = 0; at < padded_; at += kPairLanes) {
      const Pair v = load_pair(&row[at]);
      store(&row[at],
            Pair{__builtin_shuffle(v.a, v.b, sources[0]), __builtin_shuffle(v.a, v.b, sources[1])});
    }
    return row;
  }

  // Calls f(offset in the tensor, offset in the row, number of valid lanes) in parallel for every
  // Pair of the tensor.
  template <class F>
  void each(const F& f) const {
    parallel_parts(rows_, length_, [&](i64 begin, i64 end, i64) {
      for (i64 at = begin * length_; at < end * length_; at += length_)
        for_pairs(std::min(length_, size_ - at), [f, at](i64 i, i64 m) { f(at + i, i, m); });
    });
  }

  // Computes N per-channel sums. f(offset, column, lanes, add) is called for every Pair, and calls
  // add(k, value) to contribute to sum k. Up to 256 rows are summed in float32 and those totals in
  // double, so that the rounding error does not grow with the batch size.
  template <int N, class F>
  std::array<std::vector<double>, N> sums(const F& f) const {
    constexpr i64 kRun = 256;
    const i64 padded = padded_;
    const auto totals = parallel_sums<double>(
        rows_, length_, N * padded, [&](i64 begin, i64 end, i64, double* own) {
          float* run = thread_memory(N * padded);
          // Process the blocks from last to first. The previous layer left the last rows in cache,
          // and this leaves the first rows there for the next pass.
          for (i64 last = end; last > begin; last -= kRun) {
            std::fill_n(run, N * padded, 0.f);
            for (i64 row = std::max(begin, last - kRun); row < last; ++row)
              for_pairs(std::min(length_, size_ - row * length_),
                        [f, run, padded, at = row * length_](i64 i, i64 m) {
                          f(at + i, i, m, [=](int k, Pair term) {
                            float* sum = run + k * padded + i;
                            store(sum, load_pair(sum) + masked<T>(term, m));
                          });
                        });
#pragma omp simd
            for (i64 i = 0; i < N * padded; ++i) own[i] += run[i];
          }
        });
    std::array<std::vector<double>, N> result;
    result.fill(std::vector<double>(channels_));
    for (i64 row = 0; channels_ && row < N; ++row)
      for (i64 at = 0; at < length_; at += channels_)
        for (i64 c = 0; c < channels_; ++c)
          result[row][c] += totals[row * padded + paired<T>(at + c)];
    return result;
  }

 private:
  i64 channels_, size_, length_, rows_, padded_;
};

// The same loops over a channels-first float32 tensor. A Pair holds pixels of one channel, so the
// "row" of coefficients has a Pair for each channel.
class ChannelPlanes {
 public:
  using Element = float;

  explicit ChannelPlanes(const Shape& shape)
      : channels_(shape[1]),
        pixels_(product(shape, 2)),
        per_plane_(ceil_div(pixels_, kPiece)),
        pieces_(shape[0] * channels_ * per_plane_) {}

  template <class F>
  std::vector<float> repeat(F&& value) const {
    std::vector<float> row(channels_ * kPairLanes);
    for (i64 c = 0; c < channels_; ++c) std::fill_n(&row[c * kPairLanes], kPairLanes, value(c));
    return row;
  }

  template <class F>
  void each(const F& f) const {
    parallel_parts(pieces_, std::min(pixels_, kPiece), [&](i64 begin, i64 end, i64) {
      for (i64 piece = begin; piece < end; ++piece) for_piece(piece, f);
    });
  }

  template <int N, class F>
  std::array<std::vector<double>, N> sums(const F& f) const {
    const auto totals = parallel_sums<double>(
        pieces_, std::min(pixels_, kPiece), N * channels_,
        [&](i64 begin, i64 end, i64, double* own) {
          for (i64 piece = begin; piece < end; ++piece) {
            Pair run[N] = {};
            for_piece(piece, [f, &run](i64 at, i64 column, i64 m) {
              f(at, column, m,
                [&run, m](int k, Pair term) { run[k] = run[k] + masked<float>(term, m); });
            });
            for (int k = 0; k < N; ++k)
              own[k * channels_ + channel_of(piece)] += sum(run[k].a + run[k].b);
          }
        });
    std::array<std::vector<double>, N> result;
    for (int k = 0; k < N; ++k)
      result[k].assign(totals.get() + k * channels_, totals.get() + (k + 1) * channels_);
    return result;
  }

 private:
  static constexpr i64 kPiece = 4096;  // the pixels that are summed in float32

  i64 channel_of(i64 piece) const { return piece / per_plane_ % channels_; }
  template <class F>
  GMP_INLINE void for_piece(i64 piece, const F& f) const {
    const i64 first = piece % per_plane_ * kPiece, at = piece / per_plane_ * pixels_ + first;
    for_pairs(std::min(kPiece, pixels_ - first), [f, at, column = channel_of(piece) * kPairLanes](
                                                     i64 i, i64 m) { f(at + i, column, m); });
  }

  i64 channels_, pixels_, per_plane_, pieces_;
};

inline std::vector<float> floats_of(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  tensor.read(0, values.size(), values.data());
  return values;
}

template <class F>
void write_each(const Destination& to, F&& value) {
  if (!to) return;
  std::vector<float> values(to.tensor.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = value(i);
  to.write(0, values.size(), values.data());
}

// The backward pass of a fused ReLU, computed from its output. It overwrites `gradient` if nothing
// else refers to that tensor.
Tensor relu_backward(const Bounds& relu, const Tensor& result, const Tensor& gradient);
// Sums a tensor over all axes but the last, as for a bias gradient. Does nothing if `to` is empty.
void sum_rows(const Tensor& matrix, const Destination& to);

// Rounds a bias to `dtype`, the dtype of the layer's output, and returns it as float32 values.
inline std::vector<float> rounded_bias(const Tensor& bias, int dtype) {
  return floats_of(converted(bias, dtype));
}

}  // namespace gmp
