// Runs C++ on MXNet's engine, over NDArrays that Python names by their handles.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace gmp::engine {

using Handle = void*;

constexpr int kInt32 = 4;

// What can be known of an array before the engine has computed it.
struct Facts {
  int dtype = -1;
  int device_id = 0;
  std::vector<int64_t> shape;
  // On a CPU, and dense or row-sparse.
  bool on_cpu = false;
  bool sparse = false;

  int64_t size() const;
  int64_t row_size() const;
  // Whether the kernels can take it as a gradient.
  bool is_readable() const;
  // Whether they can take it as anything.
  bool fits() const { return is_readable() && !sparse; }
};

Facts facts_of(Handle array);

// An array's values in plain layout; null where the handle was null.
struct Memory {
  void* data = nullptr;
  // The numbers of the rows that a sparse array has, in rising order.
  const int64_t* rows = nullptr;
  int64_t row_count = 0;
};
using Memories = std::vector<Memory>;
using Work = std::function<void(const Memories&)>;

// Queues work, which has sole use of the arrays while it runs. Returns MXNet's status code.
// Brief work runs on the caller's thread if its arrays are ready: waking a worker takes longer.
int push(const char* name, int device_id, const std::vector<Handle>& arrays, Work work,
         bool is_brief = false);

}  // namespace gmp::engine
