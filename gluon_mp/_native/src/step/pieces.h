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
};
constexpr int64_t kPieceSize = 1 << 14;

inline void cut(size_t tensor, int64_t size, std::vector<Piece>& pieces) {
  for (int64_t begin = 0; begin < size; begin += kPieceSize) {
    pieces.push_back({tensor, begin, std::min(kPieceSize, size - begin)});
  }
}

// Calls f(index, piece) on all threads, in runs that are long enough for the prefetcher.
template <class F>
void for_pieces(const std::vector<Piece>& pieces, F&& f) {
#pragma omp parallel for schedule(dynamic, 4) if (pieces.size() > 4)
  for (size_t i = 0; i < pieces.size(); ++i) f(i, pieces[i]);
}

// Finite exactly when all n values are.
template <class T>
double sum_of_squares(const T* x, int64_t n) {
  Vec a{}, b{}, c{}, d{};
  const auto square = [](Vec v) { return v * v; };
  int64_t done = 0;
  for (; done + 4 * kLanes <= n; done += 4 * kLanes) {
    a += square(load(x + done));
    b += square(load(x + done + kLanes));
    c += square(load(x + done + 2 * kLanes));
    d += square(load(x + done + 3 * kLanes));
  }
  for (; done < n; done += kLanes) a += square(load(x + done, n - done));
  const float quick = sum((a + b) + (c + d));
  if (quick > 1e-25f && std::isfinite(quick)) return quick;

  // Squares may have left fp32's range. The piece is still in the cache.
  using Doubles = double __attribute__((vector_size(kLanes * sizeof(double))));
  Doubles lanes{};
  for_lanes(n, [&](int64_t i, int64_t count) {
    const Doubles v = __builtin_convertvector(load(x + i, count), Doubles);
    lanes += v * v;
  });
  double total = 0;
  for (int i = 0; i < kLanes; ++i) total += lanes[i];
  return total;
}

inline double sum_of_squares(const void* data, int dtype, const Piece& piece) {
  double total = 0;
  with_type(dtype, [&](auto type) {
    total = sum_of_squares(static_cast<const decltype(type)*>(data) + piece.begin, piece.size);
  });
  return total;
}

}  // namespace gmp::step
