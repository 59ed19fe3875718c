// Chooses how to cut a kernel's work into tasks for the threads.
#pragma once

#include "math/products.h"

namespace gmp {

// Work that can be cut along three axes. Finer cuts keep more threads busy, but repeat work: each
// task of a GEMM, for example, copies its own blocks of both operands.
struct Divisible {
  i64 copies;          // the number of independent problems, such as groups or matrices
  Triple least, most;  // the limits on the number of parts along each axis
  // The estimated time of the longest task, given the number of parts along each axis.
  std::function<double(const Triple&)> task_time;
};

struct Partition {
  Triple parts;
  double time;  // until the last thread finishes, in the units of `task_time`
};

// The cut with which the threads finish soonest. The last axis is searched most finely. Results are
// cached under `kernel` and `sizes`, which must determine `work`.
Partition partition(const char* kernel, std::initializer_list<i64> sizes, const Divisible& work);

}  // namespace gmp
