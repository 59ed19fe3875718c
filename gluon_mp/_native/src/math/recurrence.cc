// Each time step is divided into blocks of samples x hidden units. A thread gets the same hidden
// units at every step, so its part of the packed weights stays in its cache. A block's gate values
// stay in the L1 cache.
#include "math/recurrence.h"

#include "core/parallel.h"
#include "math/functions.h"
#include "math/partition.h"

namespace gmp {
namespace {

constexpr i64 kRows = 8 * kTileRows, kUnits = std::max<i64>(kTileColumns, 32);

// The unit of work: a range of samples and a range of hidden units, for one direction at one time
// step.
struct Patch {
  i64 direction, time, row, rows, unit, units;

  // The row stride of the patch's buffers.
  i64 stride() const { return round_up(units, kLanes); }
};

// A float32 buffer for one quantity of a Patch, such as one gate or the hidden state.
class Plane {
 public:
  // These copy the patch's values from or to a matrix. `offset` is the index of the patch's first
  // element in that matrix.
  void read(const Patch& p, const Tensor& from, i64 offset, i64 stride) {
    from.read_rows(offset, stride, p.rows, p.units, values, p.stride());
  }
  void write(const Patch& p, const Tensor& to, i64 offset, i64 stride) const {
    to.write_rows(offset, stride, p.rows, p.units, values, p.stride(), false);
  }
  void clear_row(const Patch& p, i64 row) {
    std::fill_n(values + row * p.stride(), p.stride(), 0.f);
  }
  void copy_row(const Patch& p, i64 row, const Plane& from) {
    std::copy_n(from.values + row * p.stride(), p.stride(), values + row * p.stride());
  }
  GMP_INLINE Vec operator[](i64 i) const { return load(values + i); }
  GMP_INLINE void set(i64 i, Vec v) { store(values + i, v); }

  alignas(64) float values[kRows * kUnits] = {};
};

// One thread's working buffers. A GRU has three gates, and uses gate[3] for the hidden projection
// of its "new" gate.
struct Planes {
  Plane gate[4], hidden, cell, new_hidden, new_cell, output;
};

// The base class of the forward and backward passes: it distributes a time step's patches among
// threads, and computes their offsets in each tensor.
class TimeLoop {
 protected:
  TimeLoop(const RecurrenceShape& shape, const Shape& lengths, std::vector<Direction>& directions,
           i64 terms)
      : s_(shape),
        lengths_(lengths),
        directions_(directions),
        terms_(terms),
        stride_(padded_stride(terms)),
        across_(ceil_div(s_.units, kUnits)),
        down_(count_bands()),
        cost_(ceil_div(s_.batch, std::max<i64>(down_, 1)) * std::min(kUnits, s_.units) *
              s_.width() / 16),
        left_(Tensor::zeros({2, s_.directions, s_.batch, stride_})),
        planes_(part_count(s_.directions * down_ * across_, cost_)) {}

  // Into how many ranges the samples are cut: as few as fit the buffers, or more if that shortens
  // the longest thread's work. Each range reads the weights again, at the cost of about two
  // samples.
  i64 count_bands() const {
    const i64 least = ceil_div(s_.batch, kRows), columns = s_.directions * across_;
    if (least * columns == 0) return least;
    const auto time = [&](const Triple& parts) { return ceil_div(s_.batch, parts[2]) + 2.; };
    return partition("recurrence", {s_.batch, columns},
                     {columns, {1, 1, least}, {1, 1, ceil_div(s_.batch, 4)}, time})
        .parts[2];
  }

  // Calls pack(direction, range of hidden units) in parallel, so that each thread packs the weights
  // that it will later multiply by.
  template <class F>
  void pack_each(F&& pack) const {
    parallel_parts(s_.directions * across_, kUnits * s_.width(), [&](i64 begin, i64 end, i64) {
      for (i64 at = begin, count; at < end; at += count) {
        count = std::min(end - at, across_ - at % across_);
        const i64 unit = at % across_ * kUnits;
        pack(at / across_, Panels::Part{terms_, unit, std::min(count * kUnits, s_.units - unit)});
      }
    });
  }

  // Runs the n-th step of each direction in parallel: calls f(patch, the patch's rows of the
  // matmul's left operand, the thread's buffers) for every patch.
  template <class F>
  void each_patch(i64 n, const Scratch& pairs, F&& f) {
    parallel_parts(s_.directions * down_ * across_, cost_, [&](i64 begin, i64 end, i64 part) {
      if (!planes_[part]) planes_[part] = std::make_unique<Planes>();
      StridedMatrix left{};
      for (i64 at = begin; at < end; ++at) {
        const i64 direction = at / across_ / down_, band = at / across_ % down_;
        const i64 row = s_.batch * band / down_, rows = s_.batch * (band + 1) / down_ - row;
        const i64 unit = at % across_ * kUnits, time = direction ? s_.steps - 1 - n : n;
        const Patch p{direction, time, row, rows, unit, std::min(kUnits, s_.units - unit)};
        if (at == begin || unit == 0)
          left = panels_[0].left({left_.as() + in_left(p, n) - unit, stride_, 1}, rows, terms_,
                                 pairs[part]);
        f(p, left, *planes_[part]);
      }
    });
  }
  Scratch scratch_for_pairs() const { return Scratch(panels_[0].left_floats(kRows, terms_)); }

  // A patch's offset in the matmul's left operand, which is double-buffered: step n reads one
  // buffer, and writes the other for the next step.
  i64 in_left(const Patch& p, i64 n) const {
    return (((n & 1) * s_.directions + p.direction) * s_.batch + p.row) * stride_ + p.unit;
  }
  i64 in_state(const Patch& p) const { return p.row * s_.units + p.unit; }
  // A patch's offset in a tensor of shape (time steps, samples, `blocks`, hidden units), at index
  // `block` of the third axis.
  i64 in_steps(const Patch& p, i64 blocks, i64 block = 0) const {
    return ((p.time * s_.batch + p.row) * blocks + block) * s_.units + p.unit;
  }

  template <class F>
  void each_ended_row(const Patch& p, F&& f) const {
    for (i64 row = 0; !lengths_.empty() && row < p.rows; ++row)
      if (p.time >= lengths_[p.row + row]) f(row);
  }

  const RecurrenceShape& s_;
  const Shape& lengths_;
  std::vector<Direction>& directions_;
  const i64 terms_, stride_, across_, down_, cost_;
  const Tensor left_;
  std::vector<std::unique_ptr<Planes>> planes_;  // each is made by the thread that first needs it
  std::vector<Panels> panels_;
};

GMP_INLINE Vec relu(Vec x) { return clamp(x, Vec{}, splat(INFINITY)); }

class Forward : TimeLoop {
 public:
  Forward(const RecurrenceShape& shape, const Shape& lengths, std::vector<Direction>& directions)
      : TimeLoop(shape, lengths, directions, shape.units) {}

  const char* run(int dtype, const Tensor& y, bool records) {
    const i64 units = s_.units, gates = s_.gates();
    for (i64 i = 0; i < s_.directions * gates; ++i) panels_.emplace_back(units, units, dtype);
    pack_each([&](i64 direction, Panels::Part part) {
      for (i64 g = 0; g < gates; ++g)
        panels_[direction * gates + g].pack(
            {directions_[direction].weight, g * units * units, units, true}, part);
    });
    for (i64 i = 0; i < s_.directions; ++i) {
      Direction& d = directions_[i];
      d.hidden.read_rows(0, units, s_.batch, units, left_.as() + i * s_.batch * stride_, stride_);
      if (!records) continue;
      d.gates = Tensor::empty({s_.rows(), s_.width()}, dtype);
      d.recurrent = s_.cell == CellType::kGru ? Tensor::empty(d.gates.shape, dtype) : d.gates;
      d.previous = Tensor::empty({s_.rows(), units}, dtype);
      if (s_.cell == CellType::kLstm) d.cells = Tensor::empty({s_.rows(), units});
    }
    const Scratch pairs = scratch_for_pairs();
    for (i64 n = 0; n < s_.steps; ++n)
      each_patch(n, pairs, [&](const Patch& p, StridedMatrix left, Planes& planes) {
        gather(p, left, planes);
        if (records) record(p, planes);
        update_state(p.rows * p.stride(), planes);
        scatter(p, n, planes, y);
      });
    return panels_[0].kernel();
  }

 private:
  void gather(const Patch& p, StridedMatrix left, Planes& planes) const {
    const Direction& d = directions_[p.direction];
    const i64 gates = s_.gates();
    for (i64 g = 0; g < gates; ++g)
      planes.gate[g].read(p, d.sums, in_steps(p, gates, g), s_.width());
    if (s_.cell == CellType::kGru) planes.gate[3].read(p, d.reset_bias, p.unit, 0);
    planes.hidden.read(p, d.hidden, in_state(p), s_.units);
    if (s_.cell == CellType::kLstm) planes.cell.read(p, d.cell, in_state(p), s_.units);
    for (i64 g = 0; g < gates; ++g)
      panels_[p.direction * gates + g].multiply(
          p.rows, left, {s_.units, p.unit, p.units},
          planes.gate[g + (s_.cell == CellType::kGru && g == 2)].values, p.stride(), true);
  }

  void record(const Patch& p, const Planes& planes) const {
    const Direction& d = directions_[p.direction];
    for (i64 g = 0; g < s_.gates(); ++g)
      planes.gate[g].write(p, d.gates, in_steps(p, s_.gates(), g), s_.width());
    if (s_.cell == CellType::kGru)
      planes.gate[3].write(p, d.recurrent, in_steps(p, 3, 2), s_.width());
    planes.hidden.write(p, d.previous, in_steps(p, 1), s_.units);
    if (s_.cell == CellType::kLstm) planes.cell.write(p, d.cells, in_steps(p, 1), s_.units);
  }

  void update_state(i64 count, Planes& planes) const {
    auto& [gate, hidden, cell, new_hidden, new_cell, output] = planes;
    if (s_.cell == CellType::kLstm) {
      for (i64 i = 0; i < count; i += kLanes)
        new_cell.set(i, sigmoid(gate[1][i]) * cell[i] + sigmoid(gate[0][i]) * tanh(gate[2][i]));
      for (i64 i = 0; i < count; i += kLanes)
        new_hidden.set(i, sigmoid(gate[3][i]) * tanh(new_cell[i]));
    } else if (s_.cell == CellType::kGru) {
      for (i64 i = 0; i < count; i += kLanes)
        new_hidden.set(i, gate[2][i] + sigmoid(gate[0][i]) * gate[3][i]);
      for (i64 i = 0; i < count; i += kLanes) {
        const Vec update = sigmoid(gate[1][i]);
        new_hidden.set(i, (1 - update) * tanh(new_hidden[i]) + update * hidden[i]);
      }
    } else {
      for (i64 i = 0; i < count; i += kLanes)
        new_hidden.set(i, s_.cell == CellType::kTanh ? tanh(gate[0][i]) : relu(gate[0][i]));
    }
  }

  void scatter(const Patch& p, i64 n, Planes& planes, const Tensor& y) const {
    const Direction& d = directions_[p.direction];
    each_ended_row(p, [&](i64 row) {
      planes.new_hidden.copy_row(p, row, planes.hidden),
          planes.new_cell.copy_row(p, row, planes.cell);
    });
    planes.new_hidden.write(p, d.hidden, in_state(p), s_.units);
    planes.new_hidden.write(p, left_, in_left(p, n + 1), stride_);
    if (s_.cell == CellType::kLstm) planes.new_cell.write(p, d.cell, in_state(p), s_.units);
    each_ended_row(p, [&](i64 row) { planes.new_hidden.clear_row(p, row); });
    planes.new_hidden.write(p, y, in_steps(p, s_.directions, p.direction),
                            s_.directions * s_.units);
  }
};

// Backpropagation through time. In this pass the buffers `new_hidden` and `new_cell` hold the
// gradients of the state after a step. `hidden` and `cell` first hold the state before the step,
// and are then overwritten with its gradient.
class Backward : TimeLoop {
 public:
  Backward(const RecurrenceShape& shape, const Shape& lengths, std::vector<Direction>& directions)
      : TimeLoop(shape, lengths, directions, shape.width()) {}

  const char* run(int dtype, const Tensor& dy) {
    for (i64 i = 0; i < s_.directions; ++i) panels_.emplace_back(terms_, s_.units, dtype);
    pack_each([&](i64 direction, Panels::Part part) {
      panels_[direction].pack({directions_[direction].weight, 0, s_.units, false}, part);
    });
    const Scratch pairs = scratch_for_pairs();
    for (i64 n = s_.steps - 1; n >= -1; --n)
      each_patch(n, pairs, [&](const Patch& p, StridedMatrix left, Planes& planes) {
        const Direction& d = directions_[p.direction];
        if (n >= 0) gather(p, planes, dy);
        planes.new_hidden.read(p, d.hidden, in_state(p), s_.units);
        if (n + 1 < s_.steps)
          panels_[p.direction].multiply(p.rows, left, {terms_, p.unit, p.units},
                                        planes.new_hidden.values, p.stride(), true);
        if (n < 0) return planes.new_hidden.write(p, d.hidden, in_state(p), s_.units);
        update_gradients(p.rows * p.stride(), planes);
        scatter(p, n, planes);
      });
    return panels_[0].kernel();
  }

 private:
  void gather(const Patch& p, Planes& planes, const Tensor& dy) const {
    const Direction& d = directions_[p.direction];
    for (i64 g = 0; g < s_.gates(); ++g)
      planes.gate[g].read(p, d.gates, in_steps(p, s_.gates(), g), s_.width());
    if (s_.cell == CellType::kGru) {
      planes.gate[3].read(p, d.recurrent, in_steps(p, 3, 2), s_.width());
      planes.hidden.read(p, d.previous, in_steps(p, 1), s_.units);
    } else if (s_.cell == CellType::kLstm) {
      planes.cell.read(p, d.cells, in_steps(p, 1), s_.units);
      planes.new_cell.read(p, d.cell, in_state(p), s_.units);
    }
    if (dy)
      planes.output.read(p, dy, in_steps(p, s_.directions, p.direction), s_.directions * s_.units);
  }

  void update_gradients(i64 count, Planes& planes) const {
    auto& [gate, hidden, cell, new_hidden, new_cell, output] = planes;
    if (s_.cell == CellType::kLstm) {
      // Compute the activations in separate short loops. Sigmoid and tanh are long dependency
      // chains, and the CPU can overlap iterations only if the loop body is small.
      for (int g : {0, 1, 3})
        for (i64 i = 0; i < count; i += kLanes) gate[g].set(i, sigmoid(gate[g][i]));
      for (i64 i = 0; i < count; i += kLanes) gate[2].set(i, tanh(gate[2][i]));
      for (i64 i = 0; i < count; i += kLanes)
        hidden.set(i, tanh(gate[1][i] * cell[i] + gate[0][i] * gate[2][i]));
      for (i64 i = 0; i < count; i += kLanes) {
        const Vec in = gate[0][i], forget = gate[1][i], fresh = gate[2][i], out = gate[3][i];
        const Vec squashed = hidden[i], dh = new_hidden[i] + output[i];
        const Vec dc = new_cell[i] + dh * out * (1 - squashed * squashed);
        gate[0].set(i, dc * fresh * in * (1 - in));
        gate[1].set(i, dc * cell[i] * forget * (1 - forget));
        gate[2].set(i, dc * in * (1 - fresh * fresh));
        gate[3].set(i, dh * squashed * out * (1 - out));
        cell.set(i, dc * forget), hidden.set(i, Vec{});
      }
    } else if (s_.cell == CellType::kGru) {
      for (int g : {0, 1})
        for (i64 i = 0; i < count; i += kLanes) gate[g].set(i, sigmoid(gate[g][i]));
      for (i64 i = 0; i < count; i += kLanes)
        gate[2].set(i, tanh(gate[2][i] + gate[0][i] * gate[3][i]));
      for (i64 i = 0; i < count; i += kLanes) {
        const Vec reset = gate[0][i], update = gate[1][i], fresh = gate[2][i];
        const Vec dh = new_hidden[i] + output[i], dn = dh * (1 - update) * (1 - fresh * fresh);
        gate[0].set(i, dn * gate[3][i] * reset * (1 - reset));
        gate[1].set(i, dh * (hidden[i] - fresh) * update * (1 - update));
        gate[2].set(i, dn), gate[3].set(i, dn * reset);
        hidden.set(i, dh * update);
      }
    } else {
      for (i64 i = 0; i < count; i += kLanes) {
        const Vec dh = new_hidden[i] + output[i], x = gate[0][i];
        gate[0].set(i, s_.cell == CellType::kTanh ? dh * (1 - tanh(x) * tanh(x))
                       : x > 0                    ? dh
                                                  : Vec{});
        hidden.set(i, Vec{});
      }
    }
  }

  void scatter(const Patch& p, i64 n, Planes& planes) const {
    const Direction& d = directions_[p.direction];
    each_ended_row(p, [&](i64 row) {
      planes.hidden.copy_row(p, row, planes.new_hidden),
          planes.cell.copy_row(p, row, planes.new_cell);
      for (Plane& gate : planes.gate) gate.clear_row(p, row);
    });
    planes.hidden.write(p, d.hidden, in_state(p), s_.units);
    if (s_.cell == CellType::kLstm) planes.cell.write(p, d.cell, in_state(p), s_.units);
    for (i64 g = 0; g < s_.gates(); ++g) {
      const Plane& recurrent = planes.gate[g + (s_.cell == CellType::kGru && g == 2)];
      const i64 offset = in_steps(p, s_.gates(), g);
      planes.gate[g].write(p, d.gates, offset, s_.width());
      if (s_.cell == CellType::kGru) recurrent.write(p, d.recurrent, offset, s_.width());
      recurrent.write(p, left_, in_left(p, n - 1) + g * s_.units, stride_);
    }
  }
};

}  // namespace

const char* run_forward(const RecurrenceShape& shape, int dtype, const Shape& lengths,
                        std::vector<Direction>& directions, const Tensor& y, bool records) {
  return Forward(shape, lengths, directions).run(dtype, y, records);
}

const char* run_backward(const RecurrenceShape& shape, int dtype, const Shape& lengths,
                         std::vector<Direction>& directions, const Tensor& dy) {
  return Backward(shape, lengths, directions).run(dtype, dy);
}

}  // namespace gmp
