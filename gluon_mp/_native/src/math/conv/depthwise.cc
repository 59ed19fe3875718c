// Depthwise convolution, vectorized over channels. Each patch of the image is first converted to
// float32 and zero-padded, so that the inner loop is one multiply-add per kernel position at a
// precomputed offset.
#include "core/parallel.h"
#include "math/conv/windows.h"
#include "pair.h"

namespace gmp {
namespace {

// The number of output pixels (or kernel positions, for the weight gradient) accumulated at once.
// Each takes two registers, so six use 12 of AVX2's 16.
constexpr int kAtOnce = 6;
// Limits on a patch's size, chosen so that its float32 copy and its source both fit in the L2
// cache.
constexpr i64 kPatchPixels = 1024, kPatchElements = 32 << 10;

// Calls f with `count`, which is from 1 to kAtOnce, converted to a compile-time constant.
template <int Count = kAtOnce, class F>
GMP_INLINE void with_count(i64 count, F&& f) {
  if constexpr (Count > 1)
    if (count < Count) return with_count<Count - 1>(count, f);
  f(std::integral_constant<int, Count>());
}

// Calls f with the number of channels in this block. For a full block that is a compile-time
// constant, which removes the masking.
template <class F>
void with_lanes(i64 left, F&& f) {
  left >= kPairLanes ? f(std::integral_constant<i64, kPairLanes>()) : f(left);
}

// Consecutive pixels of a tensor.
struct Span {
  i64 first, count;
};

// Software prefetching for the next patch. One block of channels reads a small part of every pixel,
// a pattern that the hardware prefetcher misses. So each block prefetches one contiguous share of
// the next patch in each tensor, a little at a time as it multiplies.
class Ahead {
 public:
  // The prefetches are spread over this many calls of `step(1)`.
  Ahead(i64 channel, i64 steps) : channel_(channel), steps_(std::max<i64>(steps, 1)) {}
  void add(const Tensor& tensor, Span pixels) {
    const i64 bytes = width(tensor.dtype);
    const uintptr_t at = uintptr_t(tensor.data) +
                         (pixels.first * tensor.shape.back() + channel_ * pixels.count) * bytes;
    streams_[count_++] = {at, at, ceil_div(pixels.count * kPairLanes * bytes, steps_)};
  }
  GMP_INLINE void step(i64 steps) {
    for (int i = 0; i < count_; ++i) {
      Stream& s = streams_[i];
      uintptr_t at = s.at;
      for (s.due += steps * s.bytes_per_step; at < s.due; at += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
      s.at = at;
    }
  }

 private:
  struct Stream {
    uintptr_t at, due;
    i64 bytes_per_step;
  } streams_[3];
  int count_ = 0;
  i64 channel_, steps_;
};

// Divides the output into horizontal bands. A patch is the box of input pixels, padding included,
// that one band reads.
class Patches {
 public:
  // The bands are those of `like` if it is given, and otherwise suit pixels of `channels` values.
  Patches(const Windows& windows, i64 channels, const Patches* like = nullptr) : w_(windows) {
    Triple high{};
    for (const Windows::Tap& tap : windows.taps) {
      const auto [begin, end] = windows.reach(tap);
      if (volume({end[0] - begin[0], end[1] - begin[1], end[2] - begin[2]}) == 0) continue;
      for (int axis = 0; axis < 3; ++axis) {
        const i64 offset = tap.offset[axis];
        low_[axis] = taps.empty() ? offset : std::min(low_[axis], offset);
        high[axis] = taps.empty() ? offset : std::max(high[axis], offset);
      }
      taps.push_back(tap);
    }
    for (int axis = 0; axis < 3; ++axis) size_[axis] = high[axis] - low_[axis] + 1;
    size_[2] += (w_.grid[2] - 1) * w_.read_step[2];
    // Make each band at least as tall as the kernel, so that at most half of a patch is shared with
    // the next one.
    const i64 most = std::max(
        std::min(kPatchPixels, kPatchElements / channels) / (size_[0] * size_[2]) - size_[1],
        size_[1]);
    bands_ = ceil_div(w_.grid[1], ceil_div(most, w_.read_step[1]));
    rows = ceil_div(w_.grid[1], bands_);
    bands_ = ceil_div(w_.grid[1], rows);
    if (like) rows = like->rows, bands_ = like->bands_;
    size_[1] += (rows - 1) * w_.read_step[1];
    for (const Windows::Tap& tap : taps) {
      const auto at = [&](int axis) { return tap.offset[axis] - low_[axis]; };
      distances.push_back(((at(0) * size_[1] + at(1)) * size_[2] + at(2)) * kPairLanes);
    }
  }

  i64 count() const { return w_.batch * w_.grid[0] * bands_; }
  i64 floats() const { return volume(size_) * kPairLanes; }
  Windows::Pixel corner(i64 patch) const {
    return {patch / bands_ / w_.grid[0], {patch / bands_ % w_.grid[0], patch % bands_ * rows, 0}};
  }
  i64 rows_of(i64 patch) const { return std::min(rows, w_.grid[1] - corner(patch).at[1]); }
  // The lines of the input that a patch reads.
  Span source(i64 patch) const {
    const Windows::Pixel p = corner(patch);
    const i64 plane = p.image * w_.read_size[0] + p.at[0] * w_.read_step[0];
    return {(plane * w_.read_size[1] + p.at[1] * w_.read_step[1]) * w_.read_size[2],
            std::min(size_[1], w_.read_size[1]) * w_.read_size[2]};
  }
  // The lines of the output that a patch's band covers, with the pixels of the other phases.
  Span destination(i64 patch) const {
    const Windows::Pixel p = corner(patch);
    const i64 plane = p.image * w_.write_size[0] + p.at[0] * w_.write_step[0] + w_.write_start[0];
    const i64 top = p.at[1] * w_.write_step[1];
    return {(plane * w_.write_size[1] + top) * w_.write_size[2],
            std::min(rows * w_.write_step[1], w_.write_size[1] - top) * w_.write_size[2]};
  }
  // The offsets, in floats within a patch, between vertically and between horizontally adjacent
  // output pixels.
  i64 down() const { return w_.read_step[1] * size_[2] * kPairLanes; }
  i64 across() const { return w_.read_step[2] * kPairLanes; }

  // Copies channels [c, c + n) of a patch to `to` as float32, with zeros for the padding. The
  // image's pixels go through `map`, unless it is null.
  template <class T, class Lanes>
  void widen(i64 patch, const Tensor& tensor, const ChannelMap* map, i64 c, Lanes n,
             float* to) const {
    if (!map) return copy<T>(patch, tensor, c, n, to, [](Pair v) GMP_LAMBDA { return v; });
    const ChannelMap::Coefficients k = map->as_pairs;
    copy<T>(patch, tensor, c, n, to,
            [mean = load_pair(k.mean + c), scale = load_pair(k.scale + c),
             shift = load_pair(k.shift + c), bounds = map->bounds](Pair v)
                GMP_LAMBDA { return bounds.apply((v - mean) * scale + shift); });
  }

  std::vector<Windows::Tap> taps;  // the kernel positions that ever read a pixel of the image
  Shape distances;                 // each tap's offset in floats from its window's first pixel
  i64 rows;

 private:
  template <class T, class Lanes, class F>
  void copy(i64 patch, const Tensor& tensor, i64 c, Lanes n, float* to, const F f) const {
    const T* image = tensor.as<T>() + c;
    const i64 stride = tensor.shape.back();
    const i64 length = size_[2], begin = std::clamp<i64>(-low_[2], 0, length);
    const i64 end = std::clamp(w_.read_size[2] - low_[2], begin, length), left = low_[2];
    const Windows::Pixel p = corner(patch);
    for (i64 deep = 0; deep < size_[0]; ++deep)
      for (i64 line = 0; line < size_[1]; ++line, to += length * kPairLanes) {
        const i64 first = w_.source(p, {{low_[0] + deep, low_[1] + line, 0}, 0, 0});
        i64 x = 0;
        for (; x < (first < 0 ? length : begin); ++x) store(to + x * kPairLanes, Pair{});
        for (; x < end; ++x)
          store(to + x * kPairLanes, f(load_pair(image + (first + left + x) * stride, n)));
        for (; x < length; ++x) store(to + x * kPairLanes, Pair{});
      }
  }

  const Windows& w_;
  Triple low_{}, size_;
  i64 bands_;
};

// The output pointers and epilogue settings for one block of channels.
template <class T>
struct Output {
  T* values;
  const T* addend;
  const float* bias;  // the block's bias, followed in memory by its weights
  Bounds bounds;
  bool is_plain;
  i64 step;
};

template <int Count, class T, class Lanes>
__attribute__((noinline)) void sum_windows(const Patches& patches, const float* from, i64 times,
                                           const Output<T>& output, i64 at, Lanes n, Ahead& ahead) {
  const Output<T> out = output;
  const i64 across = patches.across(), *distances = patches.distances.data(),
            taps = patches.distances.size();
  for (; times > 0; --times, from += Count * across) {
    ahead.step(Count);
    Pair total[Count] = {};
    for (i64 tap = 0; tap < taps; ++tap) {
      const Pair weight = load_pair(out.bias + (tap + 1) * kPairLanes);
      const float* pixel = from + distances[tap];
#pragma GCC unroll 6
      for (int i = 0; i < Count; ++i) total[i] = total[i] + weight * load_pair(pixel + i * across);
    }
    if (!out.is_plain) {
#pragma GCC unroll 6
      for (int i = 0; i < Count; ++i) {
        total[i] = total[i] + load_pair(out.bias);
        if (out.addend) total[i] = total[i] + load_pair(out.addend + at + i * out.step, n);
        total[i] = out.bounds.apply(total[i]);
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Count; ++i, at += out.step) store(out.values + at, total[i], n);
  }
}

// Computes the outputs of one grid of windows.
template <class T>
class Phase {
 public:
  Phase(const Windows& windows, const Patches& like, const Tensor& weight, const Tensor& out,
        const Epilogue& epilogue)
      : patches(windows, out.shape.back(), &like),
        windows_(windows),
        out_(out),
        epilogue_(epilogue) {
    const i64 channels = out.shape.back();
    factors_.resize(round_up(channels, kPairLanes) * (patches.taps.size() + 1));
    for (i64 c = 0; c < channels; c += kPairLanes) {
      float* to = &factors_[c * (patches.taps.size() + 1)];
      for (i64 i = 0; epilogue.bias && i < std::min<i64>(kPairLanes, channels - c); ++i)
        to[paired<T>(i)] = epilogue.bias[c + i];
      for (const Windows::Tap& tap : patches.taps)
        store(to += kPairLanes, load_pair(weight.as<T>() + tap.index * channels + c, channels - c));
    }
  }

  // Computes channels [c, c + n) of a patch's band from its widened copy.
  template <class Lanes>
  void compute(i64 patch, const float* widened, i64 c, Lanes n, Ahead& ahead) const {
    const i64 channels = out_.shape.back(), step = windows_.write_step[2] * channels;
    const bool is_plain = !epilogue_.bias && !epilogue_.addend && !epilogue_.bounds;
    const Output<T> output{out_.as<T>(),
                           epilogue_.addend.as<T>(),
                           &factors_[c * (patches.taps.size() + 1)],
                           epilogue_.bounds,
                           is_plain,
                           step};
    // Divide each output row into runs of at most kAtOnce pixels, whose lengths differ by at most
    // one.
    const i64 length = windows_.grid[2], runs = ceil_div(length, kAtOnce);
    const i64 run = length / runs, long_runs = length % runs;
    Windows::Pixel p = patches.corner(patch);
    for (i64 row = 0, rows = patches.rows_of(patch); row < rows; ++row, ++p.at[1]) {
      const auto sum = [&](i64 x, i64 count, i64 times) {
        with_count(count, [&](auto known) {
          sum_windows<known>(patches, widened + row * patches.down() + x * patches.across(), times,
                             output, windows_.destination(p) * channels + c + x * step, n, ahead);
        });
      };
      if (long_runs) sum(0, run + 1, long_runs);
      sum(long_runs * (run + 1), run, runs - long_runs);
    }
  }

  const Patches patches;

 private:
  const Windows& windows_;
  const Tensor& out_;
  const Epilogue& epilogue_;
  // For each block of channels, in float32: the bias, and then the weights of each kernel position.
  std::vector<float> factors_;
};

// Runs grids that write the same planes of the output, in order of their first line. A task
// computes all of them for one band, so that the output goes to memory once.
template <class T>
void convolve(const Windows* grids, i64 count, const Tensor& in, const ChannelMap* map,
              const Tensor& weight, const Tensor& out, const Epilogue& epilogue) {
  const i64 channels = in.shape.back(), blocks = ceil_div(channels, kPairLanes);
  const Patches bands(grids[0], channels * count);
  std::vector<Phase<T>> phases;
  phases.reserve(count);
  i64 floats = 0, pixels = 0;
  for (i64 i = 0; i < count; ++i) {
    floats = std::max(floats,
                      phases.emplace_back(grids[i], bands, weight, out, epilogue).patches.floats());
    pixels += grids[i].count();
  }
  const i64 band_pixels = bands.destination(0).count;
  ChannelSums* sums = epilogue.sums;
  if (sums && !(pixels * channels == out.size() && sums->start(out, bands.count(), band_pixels)))
    sums = nullptr;
  parallel_parts(bands.count() * blocks, band_pixels * kPairLanes, [&](i64 begin, i64 end, i64) {
    float* const memory = thread_memory(floats);
    for (i64 task = begin; task < end; ++task) {
      const i64 patch = task / blocks, c = task % blocks * kPairLanes;
      const Span band = bands.destination(patch), next = bands.destination(patch + 1);
      Ahead ahead(c, band.count);
      ahead.add(in, bands.source(patch + 1)), ahead.add(out, next);
      if (sums && sums->also_read) ahead.add(sums->also_read, next);
      with_lanes(channels - c, [&](auto n) {
        for (const Phase<T>& phase : phases) {
          phase.patches.template widen<T>(patch, in, map, c, n, memory);
          phase.compute(patch, memory, c, n, ahead);
        }
        if (sums) sums->add(patch, {band.first * channels + c, c, n, band.count, channels});
      });
    }
  });
}

// Accumulates the weight gradient of `Count` kernel positions over one patch.
template <int Count>
void sum_taps(const Patches& patches, const float* patch, const i64* distances,
              const float* gradient, i64 rows, i64 length, float* sums, Ahead& ahead) {
  Pair total[Count] = {};
  const i64 across = patches.across();
  for (i64 row = 0; row < rows; ++row) {
    const float* from = patch + row * patches.down();
    for (i64 x = 0; x < length; ++x, from += across, gradient += kPairLanes) {
      if (x % 8 == 0) ahead.step(std::min<i64>(8, length - x));
      const Pair g = load_pair(gradient);
#pragma GCC unroll 6
      for (int i = 0; i < Count; ++i) total[i] = total[i] + g * load_pair(from + distances[i]);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Count; ++i)
    store(sums + i * kPairLanes, load_pair(sums + i * kPairLanes) + total[i]);
}

template <class T>
void correlate(const Windows& windows, const Tensor& x, const ChannelMap* map, const Tensor& dy,
               const Tensor& dw) {
  const Patches patches(windows, x.shape.back());
  const i64 channels = x.shape.back(), blocks = ceil_div(channels, kPairLanes);
  const i64 length = windows.grid[2], taps = patches.taps.size();
  const i64 tasks = patches.count() * blocks, cost = patches.rows * length * kPairLanes;
  const auto total = parallel_sums(
      tasks, cost, blocks * taps * kPairLanes, [&](i64 begin, i64 end, i64, float* sums) {
        float *const memory = thread_memory(patches.floats() + cost),
                     *gradient = memory + patches.floats();
        for (i64 task = begin; task < end; ++task) {
          const i64 patch = task / blocks, c = task % blocks * kPairLanes,
                    rows = patches.rows_of(patch);
          const i64 first = windows.destination(patches.corner(patch));
          const T* from = dy.as<T>() + first * channels + c;
          with_lanes(channels - c, [&](auto n) {
            patches.widen<T>(patch, x, map, c, n, memory);
            for (i64 i = 0; i < rows * length; ++i)
              store(gradient + i * kPairLanes, load_pair(from + i * channels, n));
          });
          Ahead ahead(c, rows * length * ceil_div(taps, kAtOnce));
          ahead.add(x, patches.source(patch + 1)), ahead.add(dy, patches.destination(patch + 1));
          for (i64 tap = 0, count; tap < taps; tap += count) {
            count = ceil_div(taps - tap, ceil_div(taps - tap, kAtOnce));
            with_count(count, [&](auto known) {
              sum_taps<known>(patches, memory, &patches.distances[tap], gradient, rows, length,
                              sums + c * taps + tap * kPairLanes, ahead);
            });
          }
        }
      });
  clear(dw);
  for (i64 tap = 0; tap < taps; ++tap)
    for (i64 c = 0; c < channels; ++c)
      dw.as()[patches.taps[tap].index * channels + c] =
          total[(c / kPairLanes * taps + tap) * kPairLanes + paired<T>(c % kPairLanes)];
}

}  // namespace

void depthwise(const std::vector<Windows>& phases, const Tensor& in, const ChannelMap* map,
               const Tensor& weight, const Tensor& out, const Epilogue& epilogue) {
  if (out.size() == 0) return;
  const Tensor x = converted(in, out.dtype), w = converted(weight, out.dtype);
  for (size_t first = 0, end = 0; first < phases.size(); first = end) {
    while (end < phases.size() && phases[end].write_start[0] == phases[first].write_start[0]) ++end;
    with_type(out.dtype, [&](auto tag) {
      convolve<decltype(tag)>(&phases[first], end - first, x, map, w, out, epilogue);
    });
  }
}

void depthwise_weight_gradient(const Windows& windows, const Tensor& x, const ChannelMap* map,
                               const Tensor& dy, const Tensor& dw) {
  with_half(x.dtype, [&](auto tag) { correlate<decltype(tag)>(windows, x, map, dy, dw); });
}

}  // namespace gmp
