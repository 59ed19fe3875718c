#include "math/gemm/operand.h"

#include <algorithm>

namespace gmp {
namespace {

template <class T>
void widen_mapped(const Piece& p, const Tensor& tensor, const ChannelMap& map, float* to,
                  i64 to_stride) {
  const Bounds bounds = map.bounds;
  const i64 channel = p.offset % tensor.shape.back(), stride = p.stride;
  const ChannelMap::Coefficients k = map.in_order;
  // A few rows at a time, so that the coefficients stay in registers and the rows in the L1 cache.
  constexpr i64 kRows = 8;
  for (i64 top = 0; top < p.rows; top += kRows, to += kRows * to_stride)
    for_lanes(p.columns, [=, from = tensor.as<T>() + p.offset + top * stride,
                          rows = std::min(kRows, p.rows - top)](i64 i, i64 n) {
      const Vec mean = load(k.mean + channel + i, n), scale = load(k.scale + channel + i, n),
                shift = load(k.shift + channel + i, n);
      for (i64 row = 0; row < rows; ++row)
        store(to + row * to_stride + i,
              bounds.apply((load(from + row * stride + i, n) - mean) * scale + shift), n);
    });
}

}  // namespace

Operand strided(const Tensor& tensor, Strides strides) {
  return {tensor, [strides](const Block& b, Pieces& pieces) {
            const i64 offset = b.batch * strides.batch + b.row * strides.row + b.column;
            pieces.push_back({0, b.rows, 0, b.columns, offset, strides.row});
          }};
}

void LocatedBlock::locate(const Block& b) {
  const Block stored = operand.transposed ? Block{b.batch, b.column, b.columns, b.row, b.rows} : b;
  rows = stored.rows, columns = stored.columns;
  pieces.clear();
  if (rows > 0 && columns > 0) operand.locate(stored, pieces);
}

void LocatedBlock::list(PrefetchList& lines, const Tensor& tensor) const {
  const i64 bytes = width(tensor.dtype);
  for (const Piece& p : pieces)
    if (p.offset != Piece::kZeros)
      lines.add(tensor.data + p.offset * bytes, p.columns * bytes, p.rows, p.stride * bytes);
}

void LocatedBlock::widen(float* values, i64 stride) const {
  for (const Piece& p : pieces) {
    float* to = values + p.row * stride + p.column;
    if (p.offset == Piece::kZeros)
      for (i64 row = 0; row < p.rows; ++row) std::fill_n(to + row * stride, p.columns, 0.f);
    else if (operand.map)
      with_half(operand.tensor.dtype, [&](auto tag) {
        widen_mapped<decltype(tag)>(p, operand.tensor, *operand.map, to, stride);
      });
    else
      operand.tensor.read_rows(p.offset, p.stride, p.rows, p.columns, to, stride);
  }
}

void LocatedBlock::write(const float* sums, i64 stride, const Epilogue& epilogue) const {
  const Tensor& out = operand.tensor;
  for (const Piece& p : pieces)
    epilogue.write_rows(sums + p.row * stride + p.column, stride, p.rows, p.columns, out, p.offset,
                        p.stride, epilogue.bias ? p.offset % out.shape.back() : 0);
}

}  // namespace gmp
