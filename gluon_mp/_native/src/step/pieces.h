// Cuts tensors into pieces for the threads, and sums squares over one piece.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"

namespace gmp::step {

// The cuts do not depend on the number of threads, so neither does any sum.
struct Piece {
  size_t tensor;
  int64_t begin, size;

  int64_t end() const { return begin + size; }
};
constexpr int64_t kPieceSize = 1 << 14;
// Up to this many elements, one thread does it all.
constexpr int64_t kBrief = 4 * kPieceSize;

inline void cut(size_t tensor, int64_t size, std::vector<Piece>& pieces) {
  for (int64_t begin = 0; begin < size; begin += kPieceSize) {
    pieces.push_back({tensor, begin, std::min(kPieceSize, size - begin)});
  }
}

// Calls f(index, piece) on all threads, in runs that are long enough for the prefetcher.
template <class F>
void for_pieces(const std::vector<Piece>& pieces, F&& f) {
  int64_t size = 0;
  for (size_t i = 0; i < pieces.size() && size <= kBrief; ++i) size += pieces[i].size;
#pragma omp parallel for schedule(dynamic, 4) if (size > kBrief)
  for (size_t i = 0; i < pieces.size(); ++i) f(i, pieces[i]);
}

// Adds squares in an order that does not depend on a vector's width, so that ranks on different
// CPUs find the same norms.
template <class Number>
class SquareSum {
 public:
  // The vector of the values from an offset on.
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

// Finite exactly when all n values are.
template <class T>
double sum_of_squares(const T* x, int64_t n) {
  const auto total = [&](auto&& squares) {
    for_lanes(n, [&, x](int64_t i, int64_t count) { squares.add(i, load(x + i, count)); });
    return squares.total();
  };
  const double quick = total(SquareSum<float>());
  // Squares may have left fp32's range. The piece is still in the cache.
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
