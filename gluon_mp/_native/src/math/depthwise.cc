// Depthwise convolution, vectorised over the channels.
#include "core/parallel.h"
#include "math/windows.h"

namespace gmp {
namespace {

// One tap along one row of windows: where it stays inside the image, and what it reads there.
struct Span {
  i64 begin, end;
  i64 source;  // of the row's first window, which may itself lie in the padding
  i64 index;
};

void find_spans(const Windows& windows, i64 row, std::vector<Span>& spans) {
  spans.clear();
  Windows::Pixel p = windows.pixel(row * windows.grid[2]);
  const i64 step = windows.read_step[2];
  for (const Windows::Tap& tap : windows.taps) {
    const i64 begin = p.at[2] = std::max<i64>(0, ceil_div(-tap.offset[2], step));
    const i64 end = std::min(windows.grid[2], ceil_div(windows.read_size[2] - tap.offset[2], step));
    const i64 source = windows.source(p, tap);
    if (begin < end && source >= 0) spans.push_back({begin, end, source - begin * step, tap.index});
  }
}

// Sums every tap for `Count` adjacent windows, which share each load of the weights.
template <int Count, class T>
void sum_windows(const std::vector<Span>& spans, i64 x, const T* in, i64 step, const float* weight,
                 i64 channels, float* sums) {
  for_lanes(channels, [&, in, weight, sums, x, step, channels](i64 c, i64 m) {
    Vec total[Count] = {};
    for (const Span& span : spans) {
      if (Count == 1 && (x < span.begin || x >= span.end)) continue;
      const Vec w = load(weight + span.index * channels + c, m);
      const T* from = in + (span.source + x * step) * channels + c;
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) total[i] += w * load(from + i * step * channels, m);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) store(sums + i * channels + c, total[i], m);
  });
}

}  // namespace

void depthwise(const Windows& windows, const Tensor& in, const Tensor& weight, const Tensor& out,
               const Epilogue& epilogue) {
  if (windows.count() == 0) return;
  const i64 channels = in.shape.back(), length = windows.grid[2], step = windows.read_step[2];
  const Tensor wide = converted(weight, kF32);
  const Scratch sums(8 * channels);
  parallel_parts(windows.count() / length, length * channels, [&](i64 begin, i64 end, i64 part) {
    std::vector<Span> spans;
    for (i64 row = begin; row < end; ++row) {
      find_spans(windows, row, spans);
      i64 inner_begin = 0, inner_end = length;
      for (const Span& span : spans) {
        inner_begin = std::max(inner_begin, span.begin);
        inner_end = std::min(inner_end, span.end);
      }
      const i64 first = windows.destination(windows.pixel(row * length));
      for (i64 x = 0, count; x < length; x += count) {
        const i64 room = x < inner_begin ? 0 : inner_end - x;
        count = room >= 8 ? 8 : room >= 4 ? 4 : 1;
        with_type(in.dtype, [&](auto tag) {
          using T = decltype(tag);
          const auto sum = count == 8   ? sum_windows<8, T>
                           : count == 4 ? sum_windows<4, T>
                                        : sum_windows<1, T>;
          sum(spans, x, in.as<T>(), step, wide.as(), channels, sums[part]);
        });
        const i64 stride = windows.write_step[2] * channels;
        epilogue.write_rows(sums[part], channels, count, channels, out,
                            first * channels + x * stride, stride, 0);
      }
    }
  });
}

void depthwise_weight_gradient(const Windows& windows, const Tensor& x, const Tensor& dy,
                               const Tensor& dw) {
  constexpr int kVectors = 4;
  const i64 channels = x.shape.back(), length = windows.grid[2], rows = windows.count() / length;
  const i64 step = windows.read_step[2] * channels;
  const Scratch sums(dw.size(), part_count(rows, length * channels)), wide(length * channels);
  sums.clear();
  parallel_parts(rows, length * channels, [&](i64 begin, i64 end, i64 part) {
    std::vector<Span> spans;
    for (i64 row = begin; row < end; ++row) {
      find_spans(windows, row, spans);
      const float* gradient = dy.peek(row * length * channels, length * channels, wide[part]);
      with_type(x.dtype, [&](auto tag) {
        for (const Span& span : spans) {
          const auto* in = x.as<decltype(tag)>() + span.source * channels + span.begin * step;
          const float* g = gradient + span.begin * channels;
          const i64 n = span.end - span.begin;
          float* to = sums[part] + span.index * channels;
          i64 c = 0;
          for (; c + kVectors * kLanes <= channels; c += kVectors * kLanes) {
            Vec total[kVectors] = {};
            for (i64 i = 0; i < n; ++i) {
#pragma GCC unroll 4
              for (int v = 0; v < kVectors; ++v)
                total[v] +=
                    load(in + i * step + c + v * kLanes) * load(g + i * channels + c + v * kLanes);
            }
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v)
              store(to + c + v * kLanes, load(to + c + v * kLanes) + total[v]);
          }
          for_lanes(channels - c, [&](i64 j, i64 m) {
            Vec total = load(to + c + j, m);
            for (i64 i = 0; i < n; ++i)
              total += load(in + i * step + c + j, m) * load(g + i * channels + c + j, m);
            store(to + c + j, total, m);
          });
        }
      });
    }
  });
  std::copy_n(sums.total(), dw.size(), dw.as());
}

}  // namespace gmp
