#include "math/tiles.h"

#include <algorithm>

namespace gmp {
namespace {

constexpr i64 kLine = 64;

struct Product {
  i64 k;
  StridedMatrix a;
  const float* b;
  i64 b_stride;
  float* c;
  i64 c_stride;
  bool add;
  Lines::Range ahead;
  i64 lines_per_tile;
};

// Computes `count` tiles, one below the other, and moves the product on past them.
template <int Rows, int Vectors>
void tiles(Product& p, i64 count) {
  const i64 row_stride = p.a.row_stride, column_stride = p.a.column_stride;
  const i64 b_stride = p.b_stride, c_stride = p.c_stride;
  for (; count > 0; --count, p.a.values += Rows * row_stride, p.c += Rows * c_stride) {
    const char* const* line = p.ahead.begin;
    p.ahead.begin += std::min(p.lines_per_tile, p.ahead.end - line);
    for (; line < p.ahead.begin; ++line) __builtin_prefetch(*line, 0, 2);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) __builtin_prefetch(p.c + r * c_stride);
    Vec sums[Rows][Vectors] = {};
    const float *column = p.a.values, *b = p.b;
#pragma GCC unroll 2
    for (i64 k = p.k; k > 0; --k, column += column_stride, b += b_stride) {
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const Vec factor = splat(column[r * row_stride]);
#pragma GCC unroll 2
        for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * load(b + v * kLanes);
      }
    }
    const auto each = [&, c = p.c](auto&& f) {
#pragma GCC unroll 12
      for (int i = 0; i < Rows * Vectors; ++i)
        f(c + i / Vectors * c_stride + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
    };
    if (p.add) each([](float* at, Vec& sum) { sum += load(at); });
    each([](float* at, Vec& sum) { store(at, sum); });
  }
}

template <int Vectors>
constexpr decltype(&tiles<1, 1>) kTiles[] = {tiles<1, Vectors>, tiles<2, Vectors>,
                                             tiles<3, Vectors>, tiles<4, Vectors>,
                                             tiles<5, Vectors>, tiles<6, Vectors>};

}  // namespace

const char** Lines::room_for(size_t count) {
  if (size_ + count > lines_.size()) lines_.resize(2 * (size_ + count));
  return lines_.data() + size_;
}

void Lines::add(const void* first, i64 bytes, i64 rows, i64 stride) {
  if (stride < bytes + kLine) bytes += (rows - 1) * stride, rows = 1;
  const char** next = room_for(rows * (bytes / kLine + 2));
  for (uintptr_t row = uintptr_t(first); rows > 0; --rows, row += stride)
    for (uintptr_t at = row & -kLine; at < row + bytes; at += kLine)
      *next++ = reinterpret_cast<const char*>(at);
  size_ = next - lines_.data();
}

void Lines::add(Range range) {
  const char** next = std::copy(range.begin, range.end, room_for(range.end - range.begin));
  size_ = next - lines_.data();
}

void multiply(i64 m, i64 n, i64 k, StridedMatrix a, const float* b, i64 b_stride, float* c,
              i64 c_stride, bool add, Lines::Range ahead) {
  // A tile of under four rows waits on its own sums, so the tiles share the rows evenly.
  const i64 down = ceil_div(m, kTileRows), rows = ceil_div(m, down), short_ones = rows * down - m;
  const i64 lines = ceil_div(ahead.end - ahead.begin, down * ceil_div(n, kTileColumns));
  Product p{k, a, b, b_stride, c, c_stride, add, ahead, lines};
  for (i64 j = 0; j < n; j += kTileColumns) {
    const auto* kernels = n - j > kLanes ? kTiles<2> : kTiles<1>;
    p.a = a, p.b = b + j, p.c = c + j;
    kernels[rows - 1](p, down - short_ones);
    if (short_ones) kernels[rows - 2](p, short_ones);
  }
}

}  // namespace gmp
