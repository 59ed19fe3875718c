// Passes over a channels-last tensor that use one coefficient, or make one sum, for each channel.
#pragma once

#include <array>

#include "core/layer.h"
#include "core/parallel.h"

namespace gmp {

// Several pixels are joined into one row, so that any channel count fills whole vectors.
class ChannelRows {
 public:
  explicit ChannelRows(const Shape& shape) : channels_(shape.back()), size_(product(shape)) {
    length_ = std::max<i64>(channels_, 1);
    while (length_ < 256 || (length_ % kLanes && length_ < kChunk)) length_ *= 2;
    rows_ = ceil_div(size_, length_);
  }

  // A value for each channel, repeated along a row.
  template <class F>
  std::vector<float> repeat(F&& value) const {
    std::vector<float> row(length_);
    for (i64 c = 0; c < length_; ++c) row[c] = c < channels_ ? value(c) : row[c - channels_];
    return row;
  }

  // Calls f(offset, column, lanes) for every vector.
  template <class F>
  void each(const F& f) const {
    parallel_parts(rows_, length_, [&](i64 begin, i64 end, i64) {
      for (i64 at = begin * length_; at < end * length_; at += length_)
        for_lanes(std::min(length_, size_ - at), [f, at](i64 i, i64 m) { f(at + i, i, m); });
    });
  }

  // Sums, for each channel, the N vectors that f(offset, column, lanes) returns. Short runs are
  // summed in fp32 and the runs in double, so that the error does not grow with the batch.
  template <int N, class F>
  std::array<std::vector<double>, N> sums(const F& f) const {
    constexpr i64 kRun = 256;
    const i64 parts = part_count(rows_, length_), length = length_;
    const Scratch runs(N * length, parts);
    std::vector<double> totals(parts * N * length);
    parallel_parts(rows_, length, [&](i64 begin, i64 end, i64 part) {
      float* run = runs[part];
      for (i64 row = begin; row < end;) {
        std::fill_n(run, N * length, 0.f);
        for (const i64 last = std::min(end, row + kRun); row < last; ++row)
          for_lanes(std::min(length, size_ - row * length),
                    [f, run, length, at = row * length](i64 i, i64 m) {
                      const std::array<Vec, N> terms = f(at + i, i, m);
#pragma GCC unroll 2
                      for (int k = 0; k < N; ++k)
                        store(run + k * length + i, load(run + k * length + i, m) + terms[k], m);
                    });
        for (i64 i = 0; i < N * length; ++i) totals[part * N * length + i] += run[i];
      }
    });
    std::array<std::vector<double>, N> result;
    result.fill(std::vector<double>(channels_));
    for (size_t at = 0; channels_ && at < totals.size(); at += channels_)
      for (i64 c = 0; c < channels_; ++c) result[at / length % N][c] += totals[at + c];
    return result;
  }

 private:
  i64 channels_, size_, length_, rows_;
};

inline std::vector<float> floats_of(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  tensor.read(0, values.size(), values.data());
  return values;
}

template <class F>
void write_each(const Target& to, F&& value) {
  if (!to) return;
  std::vector<float> values(to.tensor.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = value(i);
  to.write(0, values.size(), values.data());
}

// The gradient before a fused ReLU, from its result; in the memory of `gradient` if that is free.
Tensor through_relu(const Bounds& relu, const Tensor& result, const Tensor& gradient);
// Writes the sum of a matrix's rows.
void sum_rows(const Tensor& matrix, const Target& to);

// A bias as the 16-bit operator sees it.
inline std::vector<float> rounded_bias(const Tensor& bias, int dtype) {
  return floats_of(converted(bias, dtype));
}

}  // namespace gmp
