// Runs C++ on MXNet's engine, over NDArrays that Python names by their handles.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace gmp::engine {

using Handle = void*;

// What can be known of an array before the engine has computed it.
struct Facts {
  int dtype = -1;
  int device_id = 0;
  std::vector<int64_t> shape;
  bool dense_on_cpu = false;

  int64_t size() const;
  // Whether the kernels can take it.
  bool fits() const;
};

Facts facts_of(Handle array);

// Receives the memory of each array in plain layout; null where the handle was null.
using Work = std::function<void(const std::vector<void*>& memory)>;

// Queues work, which has sole use of the arrays while it runs. Returns MXNet's status code.
int push(const char* name, int device_id, const std::vector<Handle>& arrays, Work work);

}  // namespace gmp::engine
