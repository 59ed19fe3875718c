// Splits tensors into pieces, which are the threads' units of work, and sums a piece's squares.
#pragma once

#include <algorithm>
#include <vector>

#include "core/parallel.h"

namespace gmp::step {

// A range of one tensor's elements. Pieces have a fixed size, so that sums over them give the same
// bits with any number of threads.
struct Piece {
  size_t tensor;
  int64_t begin, size;

  int64_t end() const { return begin + size; }
};
constexpr int64_t kPieceSize = 1 << 14;
// Work on up to this many elements runs on one thread.
constexpr int64_t kSerialSize = 4 * kPieceSize;

inline void cut(size_t tensor, int64_t size, std::vector<Piece>& pieces) {
  for (int64_t begin = 0; begin < size; begin += kPieceSize) {
    pieces.push_back({tensor, begin, std::min(kPieceSize, size - begin)});
  }
}

// Calls f(index, piece) for each piece, in parallel. A thread takes four pieces at a time, so
// that the hardware prefetcher has long ranges to follow.
template <class F>
void for_pieces(const std::vector<Piece>& pieces, F&& f) {
  int64_t size = 0;
  for (size_t i = 0; i < pieces.size() && size <= kSerialSize; ++i) size += pieces[i].size;
  const i64 count = pieces.size(), run = size > kSerialSize ? 4 : std::max<i64>(count, 1);
  run_tasks(ceil_div(count, run), [&](Tasks& tasks, i64 thread) {
    for (i64 task; (task = tasks.take(thread)) >= 0;)
      for (i64 i = task * run; i < std::min(count, (task + 1) * run); ++i) f(i, pieces[i]);
  });
}

// Adds squares in an order that does not depend on a vector's width, so that ranks on different
// CPUs find the same norms.
template <class Number>
class SquareSum {
 public:
  // `offset` is the index, in its tensor or block, of the first of `values`.
  GMP_INLINE void add(int64_t offset, Vec values) {
    const Lanes v = __builtin_convertvector(values, Lanes);
    parts_[uint64_t(offset) % kWidth / kLanes] += v * v;
  }
  double total() const {
    double total = 0;
    for (int i = 0; i < kWidth; ++i) total += parts_[i / kLanes][i % kLanes];
    return total;
  }

 private:
  static constexpr int kWidth = 64;
  typedef Number Lanes __attribute__((vector_size(kLanes * sizeof(Number))));
  Lanes parts_[kWidth / kLanes] = {};
};

// The sum of squares of n values. It is finite if and only if all of the values are.
template <class T>
double sum_of_squares(const T* x, int64_t n) {
  const auto total = [&](auto&& squares) {
    for_lanes(n, [&, x](int64_t i, int64_t count) { squares.add(i, load(x + i, count)); });
    return squares.total();
  };
  const double quick = total(SquareSum<float>());
  // Sum again in double if the squares may have overflowed or underflowed float32.
  return quick > 1e-25 && std::isfinite(quick) ? quick : total(SquareSum<double>());
}

inline double sum_of_squares(const void* data, int dtype, const Piece& piece) {
  double total = 0;
  with_type(dtype, [&](auto type) {
    total = sum_of_squares(static_cast<const decltype(type)*>(data) + piece.begin, piece.size);
  });
  return total;
}

}  // namespace gmp::step
