// The fused optimizer step: unscale, clip, update the master and round it into the weight.
#include <type_traits>
#include <unordered_set>

#include "step/engine.h"
#include "step/pieces.h"
#include "step/rules.h"

// Left to itself, the compiler calls a long lambda for each vector, at twice the cost.
#define IN_LOOP __attribute__((always_inline))

namespace gmp::step {
namespace {

// The arrays of one tensor, in the order in which Python lists them. The unused ones are null.
enum Column { kWeight, kGradient, kMaster, kStates, kColumns = kStates + kMaxStates };

struct Tensor {
  Rates rates;
  int weight_dtype, gradient_dtype;
  int64_t size;
};

// One piece of a tensor, with its weight stored as W and its gradient as G.
template <class W, class G>
struct View {
  W* weights;
  const G* gradients;
  float *masters, *states[kMaxStates];
  int64_t size;

  View(void* const* row, const Piece& piece)
      : weights(static_cast<W*>(row[kWeight]) + piece.begin),
        gradients(static_cast<G*>(row[kGradient]) + piece.begin),
        size(piece.size) {
    const auto floats = [&](void* p) { return p ? static_cast<float*>(p) + piece.begin : nullptr; };
    masters = floats(row[kMaster]);
    for (int k = 0; k < kMaxStates; ++k) states[k] = floats(row[kStates + k]);
  }

  GMP_INLINE bool has_master() const { return !std::is_same_v<W, float> && masters; }

  // A weight that is not its rounded master was set from outside, and replaces that master.
  GMP_INLINE Vec weight(int64_t i, int64_t n) const {
    const Vec stored = load(weights + i, n);
    if (!has_master()) return stored;
    const Vec master = load(masters + i, n);
    return rounded<W>(master) == stored ? master : stored;
  }

  // Replaces each weight with f(weight, gradient, three state slots). The rule reaches f by value,
  // as do the pointers, so that no store can be taken to change them.
  template <class F>
  void update(float rescale, F f) const {
    const View v = *this;
    for_lanes(size, [v, rescale, f](int64_t i, int64_t n) IN_LOOP {
      const auto slot = [&](int k) IN_LOOP { return Slot{v.states[k] + i, n}; };
      const Vec w = f(v.weight(i, n), load(v.gradients + i, n) * rescale, slot);
      if (v.has_master()) store(v.masters + i, w, n);
      store(v.weights + i, w, n);
    });
  }
};

template <class F>
void with_view(const Tensor& tensor, void* const* row, const Piece& piece, F&& f) {
  with_type(tensor.weight_dtype, [&](auto w) {
    with_type(tensor.gradient_dtype,
              [&](auto g) { f(View<decltype(w), decltype(g)>(row, piece)); });
  });
}

template <class V>
void apply(const Rules r, const V& view) {
  const auto each = [&](auto f) { view.update(r.rescale, f); };
  if (!view.states[0]) return each([r](Vec w, Vec g, auto) IN_LOOP { return w + r.descent(w, g); });
  switch (r.rule) {
    case kSgd:
    case kLars:
      return each([r](Vec w, Vec g, auto s) IN_LOOP { return r.sgd(w, g, s(0)); });
    case kNag:
      return each([r](Vec w, Vec g, auto s) IN_LOOP { return r.nag(w, g, s(0)); });
    case kAdam:
      return each([r](Vec w, Vec g, auto s) IN_LOOP { return r.adam(w, g, s(0), s(1)); });
    case kAdamW:
      return each([r](Vec w, Vec g, auto s) IN_LOOP { return r.adamw(w, g, s(0), s(1)); });
    case kRmsProp:
      return each([r](Vec w, Vec g, auto s) IN_LOOP { return r.rmsprop(w, g, s(0)); });
    case kCenteredRmsProp:
      return each([r](Vec w, Vec g, auto s)
                      IN_LOOP { return r.centered_rmsprop(w, g, s(0), s(1), s(2)); });
    case kLamb:
      // The first pass has advanced the moments. Deriving the update again saves storing it.
      return each([r](Vec w, Vec, auto s) IN_LOOP {
        return w - r.lr * (r.direction(s(0).get(), s(1).get()) + r.wd * w);
      });
  }
}

struct Squares {
  double weight = 0, other = 0;
};

// The first pass of LARS and LAMB.
template <class V>
Squares measure(const Rules r, const V view) {
  SquareSum<float> weights, updates;
  if (r.rule == kLars) {
    if (!r.layerwise) return {};
    for_lanes(view.size, [&](int64_t i, int64_t n) IN_LOOP { weights.add(i, view.weight(i, n)); });
    return {weights.total(), sum_of_squares(view.gradients, view.size)};
  }
  for_lanes(view.size, [&](int64_t i, int64_t n) IN_LOOP {
    const Vec w = view.weight(i, n), g = r.clipped(load(view.gradients + i, n) * r.rescale);
    const Vec u = r.adapt(g, {view.states[0] + i, n}, {view.states[1] + i, n}) + r.wd * w;
    // Without an epsilon the lanes past the end hold 0 / 0.
    weights.add(i, w), updates.add(i, n < kLanes ? (lane_numbers() < int32_t(n) ? u : Vec{}) : u);
  });
  return {weights.total(), updates.total()};
}

void run(const Settings& settings, std::vector<Tensor> tensors, const std::vector<void*>& memory) {
  const auto visit = [&](const Piece& piece, auto f) {
    const Tensor& tensor = tensors[piece.tensor];
    with_view(tensor, &memory[piece.tensor * kColumns], piece,
              [&](auto view) { f(Rules{settings, tensor.rates}, view); });
  };
  const bool needs_norms = settings.rule == kLars || settings.rule == kLamb;
  // Two passes go over a few tensors at a time, so that the second finds them in the cache.
  constexpr size_t kPiecesInCache = 32;
  for (size_t first = 0, end = 0; first < tensors.size(); first = end) {
    std::vector<Piece> pieces;
    for (; end < tensors.size() && !(needs_norms && pieces.size() >= kPiecesInCache); ++end) {
      cut(end, tensors[end].size, pieces);
    }
    if (needs_norms) {
      std::vector<Squares> parts(pieces.size()), totals(end - first);
      for_pieces(pieces, [&](size_t i, const Piece& piece) {
        visit(piece, [&](const Rules& rules, auto view) { parts[i] = measure(rules, view); });
      });
      for (size_t i = 0; i < pieces.size(); ++i) {
        totals[pieces[i].tensor - first].weight += parts[i].weight;
        totals[pieces[i].tensor - first].other += parts[i].other;
      }
      for (size_t t = first; t < end; ++t) {
        const Squares& total = totals[t - first];
        const Rules rules{settings, tensors[t].rates};
        tensors[t].rates.lr *= rules.trust(std::sqrt(total.weight), std::sqrt(total.other));
      }
    }
    for_pieces(pieces, [&](size_t, const Piece& piece) {
      visit(piece, [](const Rules& rules, auto view) { apply(rules, view); });
    });
  }
}

bool fits(const engine::Handle* row, int state_count, bool needs_master) {
  const engine::Facts weight = engine::facts_of(row[kWeight]);
  const engine::Facts gradient = engine::facts_of(row[kGradient]);
  if (!weight.fits() || !gradient.fits() || gradient.shape != weight.shape) return false;
  const bool half = weight.dtype != kF32;
  if (row[kMaster] ? !half : half && needs_master) return false;
  for (int column = kMaster; column < kColumns; ++column) {
    if (column >= kStates && (column < kStates + state_count) != bool(row[column])) return false;
    if (!row[column]) continue;
    const engine::Facts facts = engine::facts_of(row[column]);
    if (!facts.fits() || facts.dtype != kF32 || facts.shape != weight.shape) return false;
  }
  return true;
}

}  // namespace

// Marks each of `count` rows of handles that gmp_step can take.
GMP_EXPORT void gmp_step_check(const engine::Handle* rows, int count, int state_count,
                               bool needs_master, bool* accepted) {
  // Two updates of one weight cannot run side by side.
  std::unordered_set<engine::Handle> weights(count);
  for (int i = 0; i < count; ++i) {
    const engine::Handle* row = rows + i * kColumns;
    accepted[i] = weights.insert(row[kWeight]).second && fits(row, state_count, needs_master);
  }
}

// Queues one step over `count` accepted rows. Returns MXNet's status code.
GMP_EXPORT int gmp_step(const Settings* settings, const engine::Handle* rows, const Rates* rates,
                        int count) {
  std::vector<Tensor> tensors;
  for (int i = 0; i < count; ++i) {
    const engine::Facts weight = engine::facts_of(rows[i * kColumns + kWeight]);
    const engine::Facts gradient = engine::facts_of(rows[i * kColumns + kGradient]);
    tensors.push_back({rates[i], weight.dtype, gradient.dtype, weight.size()});
  }
  return engine::push("gluon_mp_step", engine::facts_of(rows[kWeight]).device_id,
                      {rows, rows + count * kColumns},
                      [shared = *settings, tensors](const std::vector<void*>& memory) {
                        run(shared, tensors, memory);
                      });
}

}  // namespace gmp::step
