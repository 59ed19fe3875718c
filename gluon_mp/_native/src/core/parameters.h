// What the native core knows of Gluon's parameters, which MXNet's extension ABI does not tell it.
// Python registers their buffers, and keeps them alive for as long as they are registered.
#pragma once

#include "core/tensor.h"

namespace gmp {

// The result of `make`, kept until the engine counts another write to the weight. Only registered
// weights are kept.
Tensor cached_weight(const Tensor& weight, const std::string& layout,
                     const std::function<Tensor()>& make);

// Whether this is the gradient buffer of a parameter with grad_req='add'.
bool accumulates(const void* gradient);

}  // namespace gmp
