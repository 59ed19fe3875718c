#include "math/gemm.h"

#include "core/parallel.h"

namespace gmp {
namespace {

// A tile's sums fill twelve of AVX2's sixteen registers.
constexpr i64 kTileRows = 6, kTileColumns = 2 * kLanes;
// A block of a stays in the L2 cache while strips of b pass through L1.
constexpr i64 kRows = 240, kColumns = 512, kDepth = 256, kStrip = 64;

template <int Rows, int Vectors>
void tile(i64 k, StridedMatrix a, const float* b, i64 b_stride, float* c, i64 c_stride, bool add) {
  Vec sums[Rows][Vectors] = {};
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) __builtin_prefetch(c + r * c_stride);
  const float* column = a.values;
#pragma GCC unroll 2
  for (; k > 0; --k, column += a.column_stride, b += b_stride) {
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(column[r * a.row_stride]);
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * load(b + v * kLanes);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) {
      float* to = c + r * c_stride + v * kLanes;
      store(to, add ? sums[r][v] + load(to) : sums[r][v]);
    }
  }
}

template <int Vectors>
constexpr decltype(&tile<1, 1>) kTiles[] = {tile<1, Vectors>, tile<2, Vectors>, tile<3, Vectors>,
                                            tile<4, Vectors>, tile<5, Vectors>, tile<6, Vectors>};

// How a product is cut into tasks.
struct Split {
  i64 rows, columns, depth;
  i64 down, across, layers;

  Split(i64 batch, i64 m, i64 n, i64 k)
      : down(ceil_div(m, kRows)), across(ceil_div(n, kColumns)), layers(1) {
    const i64 threads = batch * m * n * k < (1 << 19) ? 1 : thread_count();
    for (i64 tasks; (tasks = batch * down * across * layers) % threads && tasks < 6 * threads;) {
      // Cutting the sum costs a pass over the partial results, so it has to be much longer.
      const i64 height = m / down, length = n / across, terms = k / layers / 8;
      const i64 longest = std::max({height, length, terms});
      if (longest < 2 * kTileColumns) break;
      ++(longest == terms ? layers : longest == length ? across : down);
    }
    rows = round_up(ceil_div(m, down), kTileRows);
    columns = round_up(ceil_div(n, across), kTileColumns);
    depth = ceil_div(k, layers);
    down = ceil_div(m, rows);
    across = ceil_div(n, columns);
  }
};

// Sums terms [begin, end) into c.
void sum_block(const Block& c, i64 begin, i64 end, const Operand& a, const Operand& b,
               float* a_block, float* strip, float* turned) {
  if (begin >= end) return void(std::fill_n(c.values, c.rows * c.stride, 0.f));
  const i64 step = round_up(ceil_div(end - begin, ceil_div(end - begin, kDepth)), kLanes);
  const i64 strip_stride = spread(kStrip);
  for (i64 at = begin; at < end; at += step) {
    const i64 k = std::min(step, end - at);
    StridedMatrix left{a_block, spread(k), 1};
    if (a.rows_are_summed) {
      left = {a_block, 1, spread(c.rows)};
      a.read({c.batch, at, k, c.row, c.rows, a_block, left.column_stride});
    } else {
      a.read({c.batch, c.row, c.rows, at, k, a_block, left.row_stride});
    }
    for (i64 j = 0; j < c.columns; j += kStrip) {
      const i64 n = std::min(kStrip, c.columns - j);
      if (b.rows_are_summed) {
        b.read({c.batch, at, k, c.column + j, n, strip, strip_stride});
      } else {
        for (i64 i = 0; i < n; i += kTileColumns) {
          const i64 count = std::min(kTileColumns, n - i);
          b.read({c.batch, c.column + j + i, count, at, k, turned, spread(k)});
          transpose_block(turned, spread(k), strip + i, strip_stride, count, k);
        }
      }
      multiply(c.rows, n, k, left, strip, strip_stride, c.values + j, c.stride, at > begin);
    }
  }
}

}  // namespace

void multiply(i64 m, i64 n, i64 k, StridedMatrix a, const float* b, i64 b_stride, float* c,
              i64 c_stride, bool add) {
  for (i64 j = 0; j < n; j += kTileColumns) {
    const auto* tiles = n - j > kLanes ? kTiles<2> : kTiles<1>;
    for (i64 i = 0, rows; i < m; i += rows) {
      // A tile of under four rows waits on its own sums, so the last two share their rows evenly.
      const i64 left = m - i;
      rows = left <= kTileRows ? left : left < 2 * kTileRows ? (left + 1) / 2 : kTileRows;
      tiles[rows - 1](k, {a.values + i * a.row_stride, a.row_stride, a.column_stride}, b + j,
                      b_stride, c + i * c_stride + j, c_stride, add);
    }
  }
}

void gemm(i64 batch, i64 m, i64 n, i64 k, const Operand& a, const Operand& b,
          const BlockFunction& write) {
  if (batch * m * n == 0) return;
  const Split split(batch, m, n, k);
  const i64 blocks = batch * split.down * split.across, stride = spread(split.columns);
  const i64 depth = round_up(std::min(split.depth, kDepth), kLanes);
  const Scratch a_blocks(spread(split.rows) * spread(depth)), strips(depth * spread(kStrip));
  const Scratch turned(kTileColumns * spread(depth));
  const bool partial = split.layers > 1;
  const Scratch sums(split.rows * stride, partial ? blocks * split.layers : thread_count());
  const auto block = [&](i64 index, float* values) {
    const i64 row = index / split.across % split.down * split.rows;
    const i64 column = index % split.across * split.columns;
    return Block{index / (split.across * split.down),
                 row,
                 std::min(split.rows, m - row),
                 column,
                 std::min(split.columns, n - column),
                 values,
                 stride};
  };
  parallel_tasks(blocks * split.layers, [&](i64 task, i64 thread) {
    const Block c = block(task / split.layers, sums[partial ? task : thread]);
    const i64 begin = task % split.layers * split.depth;
    sum_block(c, begin, std::min(k, begin + split.depth), a, b, a_blocks[thread], strips[thread],
              turned[thread]);
    if (!partial) write(c);
  });
  if (!partial) return;
  parallel_tasks(blocks, [&](i64 index, i64) {
    const Block c = block(index, sums[index * split.layers]);
    for (i64 layer = 1; layer < split.layers; ++layer) {
      const float* part = sums[index * split.layers + layer];
      for (i64 i = 0; i < c.rows * stride; i += kLanes)
        store(c.values + i, load(c.values + i) + load(part + i));
    }
    write(c);
  });
}

}  // namespace gmp
