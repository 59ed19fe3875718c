// The fused optimizer step. For each block of a tensor, it converts the weight, gradient and states
// to float32 in the cache, applies the optimizer's kernel, and stores the results.
#include <unordered_set>

#include "step/kernel.h"
#include "step/stored.h"

namespace gmp::step {
namespace {

enum Array { kWeight, kGradient, kMaster, kStates, kArrays = kStates + kMaxStates };

// One tensor's arrays, as `Row` in _native/fused_step.py lists them. A missing array is null.
struct Row {
  engine::Handle arrays[kArrays];
  // The storage format of the master, and then that of each state.
  Form forms[8];
  // The seed for this update's stochastic rounding.
  uint64_t key;
};

struct Tensor {
  Row row;
  std::shared_ptr<Kernel> kernel;
  int weight_dtype, gradient_dtype;
  // `width` is the length of a row if the gradient is row-sparse, and 0 if it is dense.
  int64_t size, width;
};

// Which of a block's arrays a pass writes, so that they must be stored again.
enum Changes { kNothing = 0, kWeights = 1, kMoments = 2 };

// Calls f(FloatBlock) for each block of a piece. With MissingRows::kSkip, f gets only the rows that
// a sparse gradient has.
template <class F>
void for_blocks(const Tensor& tensor, const engine::Memory* memory, const Piece& piece,
                MissingRows missing, int changes, F f) {
  const Form* forms = tensor.row.forms;
  const StoredWeight weight{
      memory[kWeight].data, tensor.weight_dtype, {memory[kMaster].data, forms[0]}};
  const engine::Memory& gradient = memory[kGradient];
  const int64_t width = tensor.width, *last = gradient.rows + gradient.row_count;
  const int64_t* row = width ? std::lower_bound(gradient.rows, last, piece.begin / width) : nullptr;
  Buffer weights, gradients, states[kMaxStates];
  const auto fetch = [&](int64_t from, int64_t offset, int64_t count) {
    with_type(tensor.gradient_dtype, [&](auto type) {
      widen(static_cast<decltype(type)*>(gradient.data) + from, gradients.values + offset, count);
    });
  };
  for (int64_t begin = piece.begin; begin < piece.end(); begin += kBlock) {
    while (width && row < last && (*row + 1) * width <= begin) ++row;
    if (width && missing == MissingRows::kSkip) {
      if (row == last || *row * width >= piece.end()) return;
      begin = std::max(begin, *row * width / kBlock * kBlock);
    }
    const Span span{begin, std::min<int64_t>(kBlock, piece.end() - begin)};
    FloatBlock block{weight.open(span, weights), gradients.values, {}, span.size};
    const int64_t next = begin + kBlock;
    const auto after = [next](const void* data, int dtype) {
      return reinterpret_cast<uintptr_t>(data) + next * (dtype == kF32 ? 4 : 2);
    };
    block.ahead[0] = after(weight.data, weight.dtype);
    block.ahead[1] =
        gradient.data && !width ? after(gradient.data, tensor.gradient_dtype) : block.ahead[0];
    block.ahead[2] = weight.master.data
                         ? reinterpret_cast<uintptr_t>(weight.master.words({next, 0}))
                         : block.ahead[0];
    const auto state = [&](int k) { return StoredState{memory[kStates + k].data, forms[1 + k]}; };
    for (int k = 0; k < kMaxStates; ++k) block.states[k] = state(k).open(span, states[k]);
    if (width) {
      if (missing == MissingRows::kZeroGradient) std::fill_n(gradients.values, kBlock, 0.f);
      for (const int64_t* at = row; at < last && *at * width < begin + span.size; ++at) {
        const int64_t first = std::max(*at * width, begin);
        const int64_t count = std::min((*at + 1) * width, begin + span.size) - first;
        if (count <= 0) continue;
        fetch((at - gradient.rows - *at) * width + first, first - begin, count);
        if (missing == MissingRows::kSkip) f(block.part(first - begin, count));
      }
    } else if (!gradient.data) {
      block.gradients = block.weights;
    } else if (tensor.gradient_dtype == kF32) {
      block.gradients = static_cast<float*>(gradient.data) + begin;
    } else {
      fetch(begin, 0, span.size);
    }
    if (!width || missing == MissingRows::kZeroGradient) f(block);
    const auto noise = [&](int array) { return Noise::of(tensor.row.key, span.number(), array); };
    if (changes & kWeights) weight.close(span, block.weights, noise(0));
    for (int k = 0; k < kMaxStates && (changes & kMoments); ++k)
      state(k).close(span, block.states[k], noise(1 + k));
  }
}

struct Squares {
  double weight = 0, other = 0;
};

// One piece's part of the norm pass of LARS and LAMB.
Squares measure(const Tensor& tensor, const engine::Memory* memory, const Piece& piece) {
  constexpr MissingRows kZero = MissingRows::kZeroGradient;
  const Kernel& kernel = *tensor.kernel;
  SquareSum<float> weights, updates;
  if (kernel.norm_pass == NormPass::kNone) return {};
  if (kernel.norm_pass == NormPass::kUpdate) {
    for_blocks(tensor, memory, piece, kZero, kMoments,
               [&](const FloatBlock& block) { kernel.measure(block, weights, updates); });
    return {weights.total(), updates.total()};
  }
  const engine::Memory weight_alone[kArrays] = {memory[kWeight], {}, memory[kMaster]};
  Tensor without_states = tensor;
  std::fill_n(without_states.row.forms + 1, kMaxStates, kFloat32);
  for_blocks(without_states, weight_alone, piece, kZero, kNothing, [&](const FloatBlock b) {
    for_lanes(b.size, [&, b](int64_t i, int64_t n) { weights.add(i, load(b.weights + i, n)); });
  });
  return {weights.total(), sum_of_squares(memory[kGradient].data, tensor.gradient_dtype, piece)};
}

void update(const Tensor& tensor, const engine::Memory* memory, const Piece& piece) {
  const Kernel& kernel = *tensor.kernel;
  engine::Memory arrays[kArrays];
  std::copy_n(memory, kArrays, arrays);
  int changes = kernel.updates_weight ? kWeights | kMoments : kMoments;
  // The norm pass has already added the gradient to the moments.
  if (kernel.norm_pass == NormPass::kUpdate) arrays[kGradient] = {}, changes = kWeights;
  for_blocks(tensor, arrays, piece, kernel.missing_rows, changes,
             [&](const FloatBlock& block) { kernel.apply(block); });
}

void run(const std::vector<Tensor>& tensors, const engine::Memories& memory) {
  const auto has_norms = [](const Tensor& t) { return t.kernel->norm_pass != NormPass::kNone; };
  const bool needs_norms = std::any_of(tensors.begin(), tensors.end(), has_norms);
  // With a norm pass, take a few tensors at a time, so that the update finds them in the cache.
  const size_t pieces_in_cache = 16 * std::max<i64>(thread_count(), 2);
  const TeamScope team;
  for (size_t first = 0, end = 0; first < tensors.size(); first = end) {
    std::vector<Piece> pieces;
    for (; end < tensors.size() && !(needs_norms && pieces.size() >= pieces_in_cache); ++end) {
      cut(end, tensors[end].size, pieces);
    }
    if (needs_norms) {
      std::vector<Squares> parts(pieces.size()), totals(end - first);
      for_pieces(pieces, [&](size_t i, const Piece& piece) {
        parts[i] = measure(tensors[piece.tensor], &memory[piece.tensor * kArrays], piece);
      });
      for (size_t i = 0; i < pieces.size(); ++i) {
        totals[pieces[i].tensor - first].weight += parts[i].weight;
        totals[pieces[i].tensor - first].other += parts[i].other;
      }
      for (size_t t = first; t < end; ++t) {
        const Squares& total = totals[t - first];
        if (has_norms(tensors[t]))
          tensors[t].kernel->set_norms(std::sqrt(total.weight), std::sqrt(total.other));
      }
    }
    for_pieces(pieces, [&](size_t, const Piece& piece) {
      update(tensors[piece.tensor], &memory[piece.tensor * kArrays], piece);
    });
  }
}

// Whether the row's arrays have the number, shapes, dtypes and devices that the kernel needs.
bool fits(const Kernel& kernel, const Row& row, bool needs_master) {
  const engine::ArrayInfo weight = engine::info_of(row.arrays[kWeight]);
  if (!kernel.is_supported || !weight.fits()) return false;
  if (kernel.updates_weight) {
    const engine::ArrayInfo gradient = engine::info_of(row.arrays[kGradient]);
    if (!gradient.is_readable() || gradient.shape != weight.shape) return false;
    if (gradient.sparse && kernel.missing_rows == MissingRows::kUnsupported) return false;
  }
  const Form master = row.forms[0];
  if (row.arrays[kMaster]) {
    if (!suits(master, weight.dtype) || !holds(row.arrays[kMaster], master, weight)) return false;
  } else if (master != kStochastic &&
             (master != kFloat32 || (needs_master && weight.dtype != kF32))) {
    return false;
  }
  for (int k = 0; k < kMaxStates; ++k) {
    const engine::Handle state = row.arrays[kStates + k];
    if (k < kernel.state_count ? !holds(state, row.forms[1 + k], weight) : bool(state))
      return false;
  }
  return true;
}

}  // namespace

// The space-separated names of a kernel's shared or per-tensor settings, in the order in which the
// functions below take their values. Null if no kernel has this name.
GMP_EXPORT const char* gmp_step_settings(const char* name, bool per_tensor) {
  const auto type = kernel_types().find(name);
  if (type == kernel_types().end()) return nullptr;
  return (per_tensor ? type->second.names.per_tensor : type->second.names.shared).c_str();
}

// Sets `accepted` for each of `count` rows that gmp_step can take, and returns how many it cannot.
GMP_EXPORT int gmp_step_check(const char* name, const double* shared, const Row* rows, int count,
                              bool needs_master, bool* accepted) {
  const auto kernel = kernel_types().at(name).make(Settings(shared));
  // Two updates of one weight must not run in parallel, so only the first is accepted.
  std::unordered_set<engine::Handle> weights(count);
  for (int i = 0; i < count; ++i) {
    accepted[i] =
        weights.insert(rows[i].arrays[kWeight]).second && fits(*kernel, rows[i], needs_master);
  }
  return std::count(accepted, accepted + count, false);
}

// Queues one step over `count` accepted rows, and returns MXNet's status code. `per_tensor` holds
// `count` values for each per-tensor setting, one setting after the other.
GMP_EXPORT int gmp_step(const char* name, const double* shared, const double* per_tensor,
                        const Row* rows, int count) {
  const KernelType& type = kernel_types().at(name);
  std::vector<Tensor> tensors;
  std::vector<engine::Handle> arrays;
  int64_t size = 0;
  for (int i = 0; i < count; ++i) {
    const engine::ArrayInfo weight = engine::info_of(rows[i].arrays[kWeight]);
    const engine::ArrayInfo gradient = engine::info_of(rows[i].arrays[kGradient]);
    tensors.push_back({rows[i], type.make(Settings(shared, per_tensor + i, count)), weight.dtype,
                       gradient.dtype, weight.size(), gradient.sparse ? gradient.row_size() : 0});
    arrays.insert(arrays.end(), rows[i].arrays, rows[i].arrays + kArrays);
    size += weight.size();
  }
  return engine::push(
      "gluon_mp_step", engine::info_of(arrays[kWeight]).device_id, arrays,
      [tensors = std::move(tensors)](const engine::Memories& memory) { run(tensors, memory); },
      size <= kSerialSize);
}

}  // namespace gmp::step
