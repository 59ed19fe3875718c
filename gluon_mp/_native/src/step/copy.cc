// Copies many small arrays in one engine call.
#include <cstring>

#include "step/engine.h"
#include "step/pieces.h"

namespace gmp::step {

// `handles` holds `count` sources and then `count` targets. Returns MXNet's status code, which is
// zero or negative, or 1 unless each pair is dense, on a CPU, and of one shape and floating dtype.
GMP_EXPORT int gmp_copy_arrays(const engine::Handle* handles, int count) {
  std::vector<int64_t> bytes;
  int64_t size = 0;
  for (int i = 0; i < count; ++i) {
    const engine::ArrayInfo from = engine::info_of(handles[i]);
    const engine::ArrayInfo to = engine::info_of(handles[count + i]);
    if (!from.fits() || !to.fits() || from.dtype != to.dtype || from.shape != to.shape) return 1;
    bytes.push_back(from.size() * (from.dtype == kF32 ? 4 : 2));
    size += from.size();
  }
  const auto work = [bytes = std::move(bytes)](const engine::Memories& memory) {
    for (size_t i = 0; i < bytes.size(); ++i)
      if (bytes[i]) std::memcpy(memory[bytes.size() + i].data, memory[i].data, bytes[i]);
  };
  return engine::push("gluon_mp_copy_arrays", engine::info_of(handles[0]).device_id,
                      {handles, handles + 2 * count}, work, size <= kSerialSize);
}

}  // namespace gmp::step
