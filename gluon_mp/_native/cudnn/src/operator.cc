// Registers the channels-last BatchNorm as an MXNet operator, through the extension ABI
// (include/mxnet/lib_api.h, version 11). It checks every array before cuDNN sees it.
//
// Inputs: x, gamma, beta, running mean, running variance and, for variant="add_relu", the residual.
// Outputs: y, and the array that the backward pass needs.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "batch_norm.h"

#define GMP_EXPORT extern "C" __attribute__((visibility("default")))

using namespace gmp;

namespace {

using Shape = std::vector<int64_t>;
using Text = const char*;

// MXNet's codes for dtypes.
constexpr int kFloat32 = 0, kFloat16 = 2;
constexpr int kOutputs = 2, kResidual = 5;

thread_local std::string failure;

// Runs `body`, and returns whether it succeeded. MXNet reads the message through `_msgGet`.
template <class Body>
int succeeds(const Body& body) {
  try {
    failure.clear();
    body();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return failure.empty();
}

void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

// The operator's attributes: `variant` (see library.py), `eps` and `momentum`.
struct Attributes {
  const Text *keys, *values;
  int count;

  std::string text(const std::string& key) const {
    const auto position = std::find(keys, keys + count, key) - keys;
    require(position < count, "the attribute " + key + " is missing");
    return values[position];
  }

  double number(const std::string& key) const {
    std::istringstream stream(text(key));  // unlike strtod, it ignores the C locale's decimal comma
    double value = 0;
    require(bool(stream >> value), key + " is not a number");
    return value;
  }

  int input_count() const { return kResidual + (text("variant") == "add_relu"); }

  BatchNorm layer(const Shape& x) const {
    const std::string variant = text("variant");
    const bool has_residual = variant == "add_relu", has_relu = has_residual || variant == "relu";
    const bool is_training = has_relu || variant == "none";
    require(is_training || variant == "inference", "unknown variant " + variant);
    require(x.size() == 4, "the data must have four axes");
    return {int(x[0]),    int(x[1]),   int(x[2]),     int(x[3]),         has_relu,
            has_residual, is_training, number("eps"), number("momentum")};
  }
};

bool is_activation(int input) { return input == 0 || input == kResidual; }
int dtype_of(int input) { return is_activation(input) ? kFloat16 : kFloat32; }
Shape shape_of(int input, const Shape& x) { return is_activation(input) ? x : Shape{x[3]}; }

// The inputs or the outputs of one call.
struct Arrays {
  const int64_t** sizes;
  const int* ranks;
  void** data;
  const int* dtypes;
  int count;

  Shape shape(int i) const {
    require(i < count && ranks[i] > 0, "array " + std::to_string(i) + " is missing");
    return {sizes[i], sizes[i] + ranks[i]};
  }

  void* checked(int i, const Shape& expected, int dtype) const {
    require(shape(i) == expected && dtypes[i] == dtype,
            "array " + std::to_string(i) + " has the wrong shape or dtype");
    return data[i];
  }

  // The operator's inputs, or their gradients, starting at array `first`.
  Operands operands(int first, int input_count, const Shape& x) const {
    void* found[kResidual + 1] = {};
    for (int i = 0; i < input_count; ++i)
      found[i] = checked(first + i, shape_of(i, x), dtype_of(i));
    return {found[0], found[1], found[2], found[3], found[4], found[kResidual]};
  }

  Saved saved(int i) const {
    const int64_t size = shape(i)[0];
    return {static_cast<float*>(checked(i, {size}, kFloat32)), size_t(size)};
  }
};

// Copies shapes into memory that MXNet will free through `_opCallFree`.
void return_shapes(const std::vector<Shape>& shapes, unsigned*** sizes, int** ranks) {
  *sizes = static_cast<unsigned**>(std::malloc(shapes.size() * sizeof(unsigned*)));
  *ranks = static_cast<int*>(std::malloc(shapes.size() * sizeof(int)));
  int i = 0;
  for (const Shape& shape : shapes) {
    (*ranks)[i] = shape.size();
    (*sizes)[i] = static_cast<unsigned*>(std::malloc(shape.size() * sizeof(unsigned)));
    std::copy(shape.begin(), shape.end(), (*sizes)[i++]);
  }
}

// MXNet never calls a registered callback. It passes the pointer back to an entry point below, so
// the pointer only has to tell the forward pass from the backward pass.
using Callback = const void*;
const char kDirections[2] = {};
const Callback kForward = &kDirections[0], kBackward = &kDirections[1];

}  // namespace

// Returns null on success, or else the reason why cuDNN cannot be used.
GMP_EXPORT Text gmp_load_cudnn(void* mxnet, int device) {
  return succeeds([&] { load_cudnn(mxnet, device); }) ? nullptr : failure.c_str();
}

GMP_EXPORT int _opVersion() { return 11; }
GMP_EXPORT int initialize(int) { return 1; }
GMP_EXPORT int _opRegSize() { return 1; }
GMP_EXPORT void _opCallFree(void* memory) { std::free(memory); }
GMP_EXPORT int _msgSize() { return failure.empty() ? 0 : 1; }
GMP_EXPORT int _msgGet(int, Text* message) { return *message = failure.c_str(), 1; }

GMP_EXPORT int _opRegGet(int, Text* name, int* is_subgraph, const Text** forward_devices,
                         const Callback** forwards, int* forward_count,
                         const Text** backward_devices, const Callback** backwards,
                         int* backward_count, const Text**, const Callback**, int* stateful_count,
                         Callback* parse, Callback* infer_type, Callback* infer_storage,
                         Callback* infer_shape, Callback* mutate) {
  static const Text gpu = "gpu";
  *name = "_gluon_mp_cudnn_batch_norm";
  *forward_devices = *backward_devices = &gpu;
  *forwards = &kForward, *backwards = &kBackward;
  *forward_count = *backward_count = 1;
  *is_subgraph = *stateful_count = 0;
  *parse = *infer_type = *infer_shape = *mutate = kForward;
  *infer_storage = nullptr;
  return 1;
}

GMP_EXPORT int _opCallParseAttrs(Callback, const Text* keys, const Text* values, int count,
                                 int* input_count, int* output_count) {
  *output_count = kOutputs;
  return succeeds([&] { *input_count = Attributes{keys, values, count}.input_count(); });
}

GMP_EXPORT int _opCallInferShape(Callback, const Text* keys, const Text* values, int count,
                                 unsigned** sizes, int* ranks, int input_count,
                                 unsigned*** input_sizes, int** input_ranks,
                                 unsigned*** output_sizes, int** output_ranks, int) {
  return succeeds([&] {
    const Shape x(sizes[0], sizes[0] + std::max(ranks[0], 0));
    const int64_t saved = saved_size(Attributes{keys, values, count}.layer(x));
    std::vector<Shape> inputs;
    for (int i = 0; i < input_count; ++i) inputs.push_back(shape_of(i, x));
    return_shapes(inputs, input_sizes, input_ranks);
    return_shapes({x, {saved}}, output_sizes, output_ranks);
  });
}

GMP_EXPORT int _opCallInferType(Callback, const Text*, const Text*, int, int* input_dtypes,
                                int input_count, int* output_dtypes, int) {
  return succeeds([&] {
    for (int i = 0; i < input_count; ++i) input_dtypes[i] = dtype_of(i);
    output_dtypes[0] = kFloat16, output_dtypes[1] = kFloat32;
  });
}

GMP_EXPORT int _opCallMutateInputs(Callback, const Text*, const Text*, int, const int** indices,
                                   int* count) {
  static const int running_statistics[] = {3, 4};
  return succeeds([&] { *indices = running_statistics, *count = 2; });
}

// MXNet passes further arguments after `stream`, for sparse arrays and random numbers.
GMP_EXPORT int _opCallFCompute(Callback direction, const Text* keys, const Text* values, int count,
                               const int64_t** in_sizes, int* in_ranks, void** in_data,
                               int* in_dtypes, size_t*, Text*, int* in_devices, int in_count,
                               const int64_t** out_sizes, int* out_ranks, void** out_data,
                               int* out_dtypes, size_t*, Text*, int*, int out_count, void*, void*,
                               void* (*allocate)(void*, int), void* allocator, void* stream) {
  return succeeds([&] {
    const Attributes attributes{keys, values, count};
    const Arrays in{in_sizes, in_ranks, in_data, in_dtypes, in_count};
    const Arrays out{out_sizes, out_ranks, out_data, out_dtypes, out_count};
    const Device device{in_devices[0], stream, [&](int n) { return allocate(allocator, n); }};
    // The backward operator's inputs are the outputs' gradients, the inputs, and the outputs.
    const int first = direction == kForward ? 0 : kOutputs, inputs = attributes.input_count();
    const Shape x = in.shape(first);
    const BatchNorm layer = attributes.layer(x);
    const Operands operands = in.operands(first, inputs, x);
    if (direction == kForward)
      return forward(layer, device, operands, out.checked(0, x, kFloat16), out.saved(1));
    require(layer.is_training, "the variant for inference has no backward pass");
    backward(layer, device, operands, in.checked(first + inputs, x, kFloat16),
             in.saved(first + inputs + 1), in.checked(0, x, kFloat16), out.operands(0, inputs, x));
  });
}

// MXNet refuses a library without these entry points, for features that this one does not use.
GMP_EXPORT int _partRegSize() { return 0; }
#define GMP_UNUSED(name) GMP_EXPORT int name() __attribute__((alias("_partRegSize")))
GMP_UNUSED(_opCallCreateOpState);
GMP_UNUSED(_opCallDestroyOpState);
GMP_UNUSED(_opCallFStatefulCompute);
GMP_UNUSED(_opCallInferSType);
GMP_UNUSED(_partCallCreateSelector);
GMP_UNUSED(_partCallFilter);
GMP_UNUSED(_partCallReset);
GMP_UNUSED(_partCallReviewSubgraph);
GMP_UNUSED(_partCallSelect);
GMP_UNUSED(_partCallSelectInput);
GMP_UNUSED(_partCallSelectOutput);
GMP_UNUSED(_partCallSupportedOps);
GMP_UNUSED(_partRegGet);
GMP_UNUSED(_partRegGetCount);
GMP_UNUSED(_passCallGraphPass);
GMP_UNUSED(_passRegGet);
GMP_UNUSED(_passRegSize);
