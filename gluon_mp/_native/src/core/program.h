// A program is a sequence of native layers that MXNet sees as a single operator. The program runs
// its own backward pass, so it can accumulate gradients in place and free activations early, which
// separate operators cannot do through MXNet's extension ABI.
#pragma once

#include <algorithm>

#include "core/layer.h"

namespace gmp {

// One layer of a program. It refers to tensors ("values") by number: the program's inputs come
// first, followed by each instruction's outputs in order.
struct Instruction {
  std::string op, name;
  Shape dtypes;  // the dtype of each output
  i64 first_result;
  Shape inputs;
  // The indices into `inputs` for which the backward pass uses the array's current contents rather
  // than those of the forward pass. Stock MXNet does that for weights.
  Shape rereads;
  Attrs attrs;
};

// Says who could modify a program's input between the forward and backward passes, which decides
// whether the input must be copied. See saved.cc, and `Exposure` in program.py.
enum Exposure { kPrivate, kResult, kData, kParameter };

struct Program {
  size_t input_count;
  Shape input_dtypes, exposures;
  Shape outputs;
  Shape mutated;    // inputs that the backward pass writes to
  Shape trainable;  // inputs whose gradient is wanted
  Shape adding;     // trainable inputs with grad_req='add'
  bool random;      // the program needs a seed from MXNet's random generator
  std::vector<Instruction> instructions;
  Shape steps;  // for each value that is not an input, the instruction that computes it

  // Parses a program from the text that program.py writes: a header line, then one line per
  // instruction, each a list of `key=value` words.
  static std::shared_ptr<const Program> parse(const std::string& text);
  // Removes the casts and transposes that a neighbouring layer can do itself. See fold.cc.
  void fold_conversions();
  size_t output_count() const { return outputs.size(); }
  size_t step_of(i64 value) const { return steps.at(value - input_count); }
  int dtype_of(i64 value) const {
    if (size_t(value) < input_count) return input_dtypes.at(value);
    const Instruction& maker = instructions[step_of(value)];
    return maker.dtypes[value - maker.first_result];
  }
};

inline bool contains(const Shape& list, i64 item) {
  return std::find(list.begin(), list.end(), item) != list.end();
}

// The state of one forward pass of a program, which its backward passes then use.
class Execution {
 public:
  Execution(std::shared_ptr<const Program> program, const std::vector<Shape>& input_shapes);

  const Program& program() const { return *program_; }
  const Shape& input_shape(size_t i) const { return values_[i].tensor.shape; }
  const Shape& output_shape(size_t i) const { return values_[program_->outputs[i]].tensor.shape; }

  void forward(const Tensors& inputs, const Tensors& outputs, uint64_t seed);
  void backward(const Tensors& output_gradients, const Tensors& inputs, const Tensors& outputs,
                const Tensors& input_gradients);

 private:
  struct Value {
    Tensor tensor;
    bool wants_gradient = false;
    bool kept = false;  // stays in memory for the backward pass
    // Kept so that the next residual sum can be recomputed from it.
    bool is_checkpoint = false;
    // Needed for the backward pass, but dropped and recomputed with its `recompute` segment.
    bool replayed = false;
    i64 last_use = -1, readers = 0;
    // The next four fields apply only to the program's inputs and outputs. See saved.cc.
    bool is_needed = false;         // the backward pass needs the values that the forward pass saw
    bool is_replayed_from = false;  // a `recompute` segment reads those values again
    Tensor saved;                   // a copy of those values
    size_t version = 0;             // the array's version counter during the forward pass
    Tensor gradient;
    bool gradient_written = false;
    // Deferred weight-gradient matmuls: each dy^T @ x has yet to be added to `gradient`.
    Tensors pending_dy, pending_x;
  };
  class InputGradients;

  void introduce_neighbours();
  void plan();
  // Gradient checkpointing for `gluon_mp.recompute`, in replay.cc.
  void plan_replays();
  void split_into_segments(size_t begin, size_t end);
  void replay(size_t last);
  // See saved.cc.
  void plan_saves();
  void save_for_backward();
  void bind_for_backward(const Tensors& inputs, const Tensors& outputs);
  Tensors backward_inputs(size_t step, const Tensors& inputs);
  Tensor reread(i64 value, const Tensors& inputs);
  void evaluate(const Tensors& outputs);
  // Runs one instruction forward. Each output is written to `destinations[its value number]` if
  // that is set, and otherwise to newly allocated memory.
  void compute(size_t step, const Tensors& destinations);
  void restore(i64 value);
  Tensors inputs_of(size_t step) const;
  Tensors results_of(size_t step) const;
  Destination gradient_destination(Value& value, const Tensor& spare);
  void give_gradient(Value& value, const Tensor& gradient);
  void add_products(Value& value);

  std::shared_ptr<const Program> program_;
  std::vector<std::unique_ptr<Operation>> layers_;
  std::vector<Value> values_;
  // The `recompute` segments, as a map from each segment's last instruction to its first.
  std::map<size_t, size_t> segments_;
  const i64 serial_;       // numbers the Executions in order of creation
  bool retained_ = false;  // retain_graph: this backward pass must not free the activations
  bool activations_freed_ = false;  // a backward pass has freed the activations
};

}  // namespace gmp
