#include <atomic>
#include <utility>

#include "core/parallel.h"
#include "core/parameters.h"
#include "core/program.h"
#include "core/screen.h"
#include "core/trace.h"
#include "math/products.h"

namespace gmp {
namespace {

std::atomic<i64> executions_made{0}, executions_retained{0};

void drop(Tensor& tensor) {
  tensor.data = nullptr;
  tensor.owner.reset();
}

i64 row_count(const Tensors& matrices) {
  i64 rows = 0;
  for (const Tensor& matrix : matrices) rows += matrix.shape[0];
  return rows;
}

Tensor stacked(const Tensors& matrices) {
  if (matrices.size() == 1) return matrices[0];
  const Tensor all =
      Tensor::empty({row_count(matrices), matrices[0].shape[1]}, matrices[0].value_dtype());
  i64 offset = 0;
  for (const Tensor& matrix : matrices) {
    copy(matrix, {all.from(offset).view(matrix.shape)});
    offset += matrix.size();
  }
  return all;
}

}  // namespace

// Python calls this before a backward pass with retain_graph=True, a flag that MXNet does not pass
// to operators. Every Execution that exists by now then keeps its activations until it is
// destroyed. A scoped flag would not work, because the engine runs the pass later, on another
// thread.
GMP_EXPORT void gmp_retain_graphs() { executions_retained = executions_made.load(); }

class Execution::InputGradients : public Gradients {
 public:
  InputGradients(Execution& run, const Shape& inputs) : run_(run), inputs_(inputs) {}

  bool wanted(size_t input) const override {
    return input < inputs_.size() && value(input).wants_gradient;
  }
  Destination destination(size_t input, const Tensor& spare) override {
    return wanted(input) ? run_.gradient_destination(value(input), spare) : Destination{};
  }
  void give(size_t input, const Tensor& gradient) override {
    if (wanted(input)) run_.give_gradient(value(input), gradient);
  }
  // For a weight that is used many times on small batches, as in an unrolled RNN cell, collect the
  // dy and x of each use and run one large matmul. Separate matmuls would each read and write the
  // whole gradient.
  void add_product(size_t input, const Tensor& dy, const Tensor& x) override {
    if (!wanted(input)) return;
    constexpr i64 kFewRows = 128, kEnoughRows = 1024;
    Value& weight = value(input);
    weight.pending_dy.push_back(dy), weight.pending_x.push_back(x);
    const bool is_input = size_t(inputs_[input]) < run_.program_->input_count;
    const bool defers = is_input && weight.readers > 1 && x.shape[0] <= kFewRows;
    if (!defers || row_count(weight.pending_x) >= kEnoughRows) run_.add_products(weight);
  }

 private:
  Value& value(size_t input) const { return run_.values_[inputs_[input]]; }

  Execution& run_;
  const Shape& inputs_;
};

Execution::Execution(std::shared_ptr<const Program> program, const std::vector<Shape>& input_shapes)
    : program_(std::move(program)), serial_(executions_made++) {
  require(input_shapes.size() == program_->input_count, "a program got another number of inputs");
  values_.reserve(input_shapes.size() + program_->steps.size());
  for (const Shape& shape : input_shapes) values_.emplace_back().tensor.shape = shape;
  for (i64 input : program_->trainable) values_.at(input).wants_gradient = true;
  for (const Instruction& instruction : program_->instructions) {
    bool wants_gradient = false;
    std::vector<Shape> shapes;
    for (i64 input : instruction.inputs) {
      shapes.push_back(values_.at(input).tensor.shape);
      wants_gradient |= values_[input].wants_gradient;
      values_[input].last_use = layers_.size();
      ++values_[input].readers;
    }
    try {
      layers_.push_back(registered_layers().at(instruction.op).make(instruction.attrs));
      layers_.back()->recording = wants_gradient &= layers_.back()->has_gradient();
      shapes = layers_.back()->prepare_results(shapes);
      require(shapes.size() == instruction.dtypes.size(), "it has another number of results");
    } catch (const std::exception& error) {
      throw std::invalid_argument(instruction.name + ": " + error.what());
    }
    for (size_t i = 0; i < shapes.size(); ++i) {
      Value& result = values_.emplace_back();
      result.tensor.shape = std::move(shapes[i]);
      result.tensor.dtype = instruction.dtypes[i];
      result.wants_gradient = wants_gradient;
    }
  }
  introduce_neighbours();
  plan();
  plan_replays();
  plan_saves();
}

void Execution::introduce_neighbours() {
  for (size_t step = 0; step < layers_.size(); ++step) {
    const i64 value = program_->instructions[step].inputs[0];
    if (size_t(value) < program_->input_count) continue;
    const size_t producer = program_->step_of(value);
    if (value != program_->instructions[producer].first_result) continue;
    const bool is_only_reader = values_[value].readers == 1 && !contains(program_->outputs, value);
    layers_[step]->set_producer(*layers_[producer], is_only_reader);
    layers_[producer]->add_reader(*layers_[step]);
  }
}

// Decides which activations stay in memory for the backward pass. For a view, or the output of a
// layer that is cheap to recompute, the layer's input is kept instead.
void Execution::plan() {
  for (size_t step = layers_.size(); step-- > 0;) {
    const Operation& layer = *layers_[step];
    const Shape& inputs = program_->instructions[step].inputs;
    Value& result = values_[program_->instructions[step].first_result];
    if (layer.recording) {
      result.kept |= layer.keeps_output();
      for (size_t i = 0; i < inputs.size(); ++i) values_[inputs[i]].kept |= layer.keeps_input(i);
    }
    const bool source_is_free =
        values_[inputs[0]].kept || size_t(inputs[0]) < program_->input_count;
    // In a chain of residual blocks, keep every second output for the backward pass, so that a
    // dropped one is recomputed with one layer.
    Value& last = values_[inputs.back()];
    const bool joins = inputs.size() > 1 && last.tensor.shape == result.tensor.shape;
    const bool is_cheap = layer.is_cheap() && source_is_free && !(joins && result.is_checkpoint);
    if (result.kept && (layer.is_view() || is_cheap)) {
      last.is_checkpoint |= joins;
      result.kept = false;
      values_[inputs[0]].kept = true;
      if (!layer.is_view())
        for (i64 input : inputs) values_[input].kept = true;
    }
  }
}

Tensors Execution::inputs_of(size_t step) const {
  Tensors inputs;
  for (i64 input : program_->instructions[step].inputs) inputs.push_back(values_[input].tensor);
  return inputs;
}

Tensors Execution::results_of(size_t step) const {
  const Instruction& instruction = program_->instructions[step];
  Tensors results;
  for (size_t i = 0; i < instruction.dtypes.size(); ++i)
    results.push_back(values_[instruction.first_result + i].tensor);
  return results;
}

void Execution::compute(size_t step, const Tensors& destinations) {
  const Instruction& instruction = program_->instructions[step];
  Operation& layer = *layers_[step];
  const Timer timer(instruction, layer, layer.repeated ? "backward" : "forward");
  const Tensors inputs = inputs_of(step);
  for (size_t i = 0; i < instruction.dtypes.size(); ++i) {
    const size_t value = instruction.first_result + i;
    const bool is_placed = value < destinations.size() && destinations[value];
    Tensor& result = values_[value].tensor;
    if (layer.is_view()) {
      result = inputs[0].view(result.shape);
      if (is_placed) copy(result, {destinations[value]});
    } else {
      result = is_placed ? destinations[value] : Tensor::empty(result.shape, result.dtype);
    }
  }
  layer.forward_results(inputs, results_of(step));
  layer.repeated = true;
}

void Execution::evaluate(const Tensors& outputs) {
  const size_t first = program_->input_count;
  Tensors destinations(values_.size());
  for (size_t i = 0; i < outputs.size(); ++i) destinations[program_->outputs[i]] = outputs[i];
  Screen screen(*program_);
  for (size_t step = 0; step < layers_.size(); ++step) {
    compute(step, destinations);
    if (screen) screen.check(program_->instructions[step], inputs_of(step), results_of(step)[0]);
    for (i64 input : program_->instructions[step].inputs) {
      Value& value = values_[input];
      const bool is_done = size_t(input) >= first && value.last_use == i64(step);
      if (is_done && !value.kept && !destinations[input]) drop(value.tensor);
    }
  }
  if (!outputs.empty()) save_for_backward();
  // Free the activations that backward does not need. Also forget pointers into MXNet's arrays,
  // which may move; the backward pass is given them again.
  for (size_t i = first; i < values_.size(); ++i)
    if (!values_[i].kept || !values_[i].tensor.owner) drop(values_[i].tensor);
  activations_freed_ = false;
}

void Execution::forward(const Tensors& inputs, const Tensors& outputs, uint64_t seed) {
  const TeamScope team;
  for (size_t i = 0; i < inputs.size(); ++i) values_[i].tensor = inputs[i];
  for (size_t step = 0; step < layers_.size(); ++step) {
    layers_[step]->seed = seed + step;
    layers_[step]->repeated = false;
  }
  for (size_t i = inputs.size(); i < values_.size(); ++i) drop(values_[i].tensor);
  evaluate(outputs);
  trim_memory_pool();
}

void Execution::restore(i64 value) {
  if (values_[value].tensor) return;
  const size_t step = program_->step_of(value);
  const Shape& inputs = program_->instructions[step].inputs;
  for (size_t i = 0; i < (layers_[step]->is_view() ? 1 : inputs.size()); ++i) restore(inputs[i]);
  compute(step, {});
}

Destination Execution::gradient_destination(Value& value, const Tensor& spare) {
  const Tensor& like = value.tensor;
  const bool is_input = size_t(&value - values_.data()) < program_->input_count;
  if (!value.gradient) {
    const bool fits =
        spare.owner.use_count() == 1 && spare.dtype == like.dtype && spare.size() == like.size();
    value.gradient = fits ? spare.view(like.shape) : Tensor::empty(like.shape, like.dtype);
  } else if (!is_input && value.gradient.owner.use_count() != 1) {
    const Tensor shared = std::exchange(value.gradient, Tensor::empty(like.shape, like.dtype));
    copy(shared, {value.gradient});
  }
  return {value.gradient, std::exchange(value.gradient_written, true)};
}

void Execution::give_gradient(Value& value, const Tensor& gradient) {
  if (value.gradient || gradient.dtype != value.tensor.dtype)
    return copy(gradient, gradient_destination(value, {}));
  value.gradient = gradient.view(value.tensor.shape);
  value.gradient_written = true;
}

void Execution::add_products(Value& value) {
  if (value.pending_dy.empty()) return;
  const Tensor dy = stacked(std::exchange(value.pending_dy, {}));
  const Tensor x = stacked(std::exchange(value.pending_x, {}));
  const Destination dw = gradient_destination(value, {});
  matmul({1, dy.shape[1], x.shape[1], x.shape[0]}, {dy, true}, {x}, dw.tensor, Epilogue::into(dw));
}

void Execution::backward(const Tensors& output_gradients, const Tensors& inputs,
                         const Tensors& outputs, const Tensors& input_gradients) {
  const TeamScope team;
  const size_t first = program_->input_count;
  retained_ = serial_ < executions_retained;
  bind_for_backward(inputs, outputs);
  activations_freed_ = !retained_;
  for (size_t i = 0; i < first; ++i)
    values_[i].gradient = input_gradients[i], values_[i].gradient_written = false;
  // With grad_req='add', accumulate only if the buffer is the parameter's own gradient array. Any
  // other buffer is a temporary that MXNet will add itself.
  for (i64 i : program_->adding) values_[i].gradient_written = accumulates(input_gradients[i].data);
  for (size_t i = 0; i < program_->outputs.size(); ++i) {
    Value& value = values_[program_->outputs[i]];
    if (value.wants_gradient) give_gradient(value, output_gradients[i]);
  }
  for (size_t step = layers_.size(); step-- > 0;) {
    replay(step);
    const Instruction& instruction = program_->instructions[step];
    Operation& layer = *layers_[step];
    Value* const results = &values_[instruction.first_result];
    Tensors gradient;
    bool is_reached = false;
    for (size_t i = 0; i < instruction.dtypes.size(); ++i) {
      is_reached |= bool(gradient.emplace_back(std::exchange(results[i].gradient, {})));
      results[i].gradient_written = false;
    }
    if (is_reached && layer.recording) {
      for (size_t i = 0; i < instruction.inputs.size(); ++i)
        if (layer.keeps_input(i)) restore(instruction.inputs[i]);
      if (layer.keeps_output()) restore(instruction.first_result);
      const Timer timer(instruction, layer, "backward");
      InputGradients gradients(*this, instruction.inputs);
      layer.retained = retained_;
      layer.backward_results(backward_inputs(step, inputs), results_of(step), gradient, gradients);
    }
    for (size_t i = 0; i < gradient.size(); ++i)
      if (!retained_ || !results[i].kept || layer.is_view() || !results[i].tensor.owner)
        drop(results[i].tensor);
  }
  for (size_t i = 0; i < first; ++i) {
    add_products(values_[i]);
    if (values_[i].wants_gradient && !values_[i].gradient_written) clear(input_gradients[i]);
    drop(values_[i].tensor);
  }
  if (activations_freed_)
    for (Value& value : values_) value.saved = {};
}

}  // namespace gmp
