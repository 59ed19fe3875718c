// The entry points of MXNet's extension ABI (include/mxnet/lib_api.h, version 11), for the one
// operator that runs a program. MXNet's own helper for this ABI rejects bfloat16.
#include <random>

#include "core/program.h"

using namespace gmp;

namespace {

thread_local std::string last_error;

template <class F>
int guarded(F&& f) {
  last_error.clear();
  try {
    f();
    return 1;
  } catch (const std::bad_alloc&) {
    last_error = "gluon_mp: out of memory; try a smaller batch";
  } catch (const std::exception& error) {
    last_error = std::string("gluon_mp: ") + error.what();
  }
  return 0;
}

struct Dict {
  const char* const* keys;
  const char* const* values;
  int size;

  const char* at(const char* key) const {
    for (int i = 0; i < size; ++i)
      if (!std::strcmp(keys[i], key)) return values[i];
    throw std::invalid_argument(std::string("the operator lacks '") + key + "'");
  }
  std::shared_ptr<const Program> program() const { return Program::parse(at("program")); }
};

std::vector<Shape> shapes_of(unsigned** shapes, const int* ranks, int count) {
  std::vector<Shape> result;
  for (int i = 0; i < count; ++i) {
    require(ranks[i] >= 0, "an input's shape is unknown");
    result.emplace_back(shapes[i], shapes[i] + ranks[i]);
  }
  return result;
}

// MXNet frees these through _opCallFree.
template <class T>
T* hand_over(const Shape& items) {
  T* array = static_cast<T*>(std::calloc(items.size() + 1, sizeof(T)));
  std::copy(items.begin(), items.end(), array);
  return array;
}

void hand_over(const std::vector<Shape>& shapes, unsigned*** sizes, int** ranks) {
  *sizes = static_cast<unsigned**>(std::calloc(shapes.size() + 1, sizeof(unsigned*)));
  *ranks = hand_over<int>(Shape(shapes.size()));
  for (size_t i = 0; i < shapes.size(); ++i) {
    (*sizes)[i] = hand_over<unsigned>(shapes[i]);
    (*ranks)[i] = shapes[i].size();
  }
}

// The shapes that come with a call dangle once two inputs have left oneDNN's blocked layouts, so
// each array takes the shape that its run was made for.
struct Arrays {
  void** data;
  const int* dtypes;
  const size_t* versions;

  Tensors take(size_t count, const std::function<Shape(size_t)>& shape) {
    static char nothing;  // an empty array has no memory, but it is still an array
    Tensors tensors;
    for (size_t i = 0; i < count; ++i, ++data, ++dtypes, ++versions)
      tensors.push_back(
          {shape(i), *dtypes, *data ? static_cast<char*>(*data) : &nothing, {}, *versions});
    return tensors;
  }
};

// MXNet reads the flags of its CustomStatefulOp out of a state, and warns unless one is set.
struct State {
  void* virtual_table = nullptr;
  bool ignore_warning = true, created = true;
  Run run;

  State(std::shared_ptr<const Program> program, const std::vector<Shape>& shapes)
      : run(std::move(program), shapes) {}
};

void unused() {}

}  // namespace

GMP_EXPORT int _opVersion() { return 11; }
GMP_EXPORT int initialize(int) { return 1; }
GMP_EXPORT int _msgSize() { return !last_error.empty(); }
GMP_EXPORT int _msgGet(int, const char** message) {
  *message = last_error.c_str();
  return 1;
}
GMP_EXPORT void _opCallFree(void* pointer) { std::free(pointer); }
GMP_EXPORT int _opRegSize() { return 1; }

// MXNet only tests these callbacks for null, and passes them back to the entry points below.
using Callback = void (*)();
GMP_EXPORT int _opRegGet(int, const char** name, int* is_subgraph, const char***, Callback**,
                         int* forward_count, const char***, Callback**, int* backward_count,
                         const char*** create_devices, Callback** create, int* create_count,
                         Callback* parse, Callback* infer_type, Callback* infer_storage,
                         Callback* infer_shape, Callback* mutate) {
  static const char* devices[] = {"cpu"};
  static Callback callbacks[] = {unused};
  *name = "_gluon_mp_program";
  *is_subgraph = *forward_count = *backward_count = 0;
  *create_devices = devices;
  *create = callbacks;
  *create_count = 1;
  *parse = *infer_type = *infer_shape = *mutate = unused;
  *infer_storage = nullptr;
  return 1;
}

// MXNet asks for these counts many times a call, so they come without parsing the program.
GMP_EXPORT int _opCallParseAttrs(Callback, const char* const* keys, const char* const* values,
                                 int size, int* inputs, int* outputs) {
  return guarded([&] {
    *inputs = std::atoi(Dict{keys, values, size}.at("input_count"));
    *outputs = std::atoi(Dict{keys, values, size}.at("output_count"));
  });
}

GMP_EXPORT int _opCallInferShape(Callback, const char* const* keys, const char* const* values,
                                 int size, unsigned** in_sizes, int* in_ranks, int in_count,
                                 unsigned*** same_sizes, int** same_ranks, unsigned*** out_sizes,
                                 int** out_ranks, int out_count) {
  return guarded([&] {
    const std::vector<Shape> inputs = shapes_of(in_sizes, in_ranks, in_count);
    const Run run(Dict{keys, values, size}.program(), inputs);
    std::vector<Shape> outputs;
    for (int i = 0; i < out_count; ++i) outputs.push_back(run.output_shape(i));
    hand_over(inputs, same_sizes, same_ranks);
    hand_over(outputs, out_sizes, out_ranks);
  });
}

GMP_EXPORT int _opCallInferType(Callback, const char* const* keys, const char* const* values,
                                int size, int*, int, int* out_dtypes, int) {
  return guarded([&] {
    const auto program = Dict{keys, values, size}.program();
    for (i64 output : program->outputs) *out_dtypes++ = program->dtype_of(output);
  });
}

GMP_EXPORT int _opCallMutateInputs(Callback, const char* const* keys, const char* const* values,
                                   int size, int** indices, int* count) {
  // MXNet copies this list and never frees it.
  thread_local std::vector<int> mutated;
  return guarded([&] {
    const auto program = Dict{keys, values, size}.program();
    mutated.assign(program->mutated.begin(), program->mutated.end());
    *indices = mutated.data();
    *count = mutated.size();
  });
}

GMP_EXPORT int _opCallCreateOpState(Callback, const char* const* keys, const char* const* values,
                                    int size, const char*, int, unsigned** sizes, int* ranks,
                                    int count, const int*, State** state) {
  return guarded([&] {
    *state = new State(Dict{keys, values, size}.program(), shapes_of(sizes, ranks, count));
  });
}

GMP_EXPORT void _opCallDestroyOpState(State* state) { delete state; }

GMP_EXPORT int _opCallFStatefulCompute(int is_forward, State* state, const i64**, int*,
                                       void** in_data, int* in_dtypes, size_t* in_versions,
                                       const char**, int*, int, const i64**, int*, void** out_data,
                                       int* out_dtypes, size_t* out_versions, const char**, int*,
                                       int,
                                       // Allocators, a CUDA stream and sparse arrays: all unused.
                                       void*, void*, void*, void*, void*, void*, void*, int*, int*,
                                       void**, void**, void**, void**, i64*, i64*, i64*, i64*,
                                       std::mt19937* random, void*) {
  return guarded([&] {
    Arrays in{in_data, in_dtypes, in_versions}, out{out_data, out_dtypes, out_versions};
    Run* run = &state->run;
    const Program& program = run->program();
    const auto inputs = [&](Arrays& arrays) {
      return arrays.take(program.input_count, [&](size_t i) { return run->input_shape(i); });
    };
    const auto outputs = [&](Arrays& arrays) {
      return arrays.take(program.output_count(), [&](size_t i) { return run->output_shape(i); });
    };
    const auto to_write = [](Tensors tensors) {
      for (const Tensor& t : tensors) prefer_huge_pages(t.data, t.size() * width(t.dtype));
      return tensors;
    };
    if (is_forward) {
      const uint64_t seed = program.random ? uint64_t{(*random)()} << 32 : 0;
      return run->forward(inputs(in), to_write(outputs(out)), seed);
    }
    const Tensors output_gradients = outputs(in), forward_inputs = inputs(in);
    run->backward(output_gradients, forward_inputs, outputs(in), to_write(inputs(out)));
  });
}

// MXNet looks all of these up, though the library has no stateless operator, partitioner or pass.
#define GMP_NOTHING(name) \
  GMP_EXPORT int name() { return 0; }
GMP_NOTHING(_opCallInferSType)
GMP_NOTHING(_opCallFCompute)
GMP_NOTHING(_partRegSize)
GMP_NOTHING(_partRegGetCount)
GMP_NOTHING(_partRegGet)
GMP_NOTHING(_partCallSupportedOps)
GMP_NOTHING(_partCallCreateSelector)
GMP_NOTHING(_partCallSelect)
GMP_NOTHING(_partCallSelectInput)
GMP_NOTHING(_partCallSelectOutput)
GMP_NOTHING(_partCallFilter)
GMP_NOTHING(_partCallReset)
GMP_NOTHING(_partCallReviewSubgraph)
GMP_NOTHING(_passRegSize)
GMP_NOTHING(_passRegGet)
GMP_NOTHING(_passCallGraphPass)
