// The sum of squares of each of many arrays, in one engine call.
#include "step/engine.h"
#include "step/pieces.h"

namespace gmp::step {

// Fills `sums`, an array of `count` doubles. Returns MXNet's status code, which is zero or
// negative, or one more than the position of an array that the kernels cannot take.
GMP_EXPORT int gmp_sum_of_squares(const engine::Handle* handles, int count, engine::Handle sums) {
  std::vector<int> dtypes;
  std::vector<Piece> pieces;
  for (int i = 0; i < count; ++i) {
    const engine::Facts facts = engine::facts_of(handles[i]);
    if (!facts.fits()) return i + 1;
    dtypes.push_back(facts.dtype);
    cut(i, facts.size(), pieces);
  }
  std::vector<engine::Handle> arrays(handles, handles + count);
  arrays.push_back(sums);
  const auto work = [dtypes, pieces](const std::vector<void*>& memory) {
    std::vector<double> parts(pieces.size());
    for_pieces(pieces, [&](size_t i, const Piece& piece) {
      parts[i] = sum_of_squares(memory[piece.tensor], dtypes[piece.tensor], piece);
    });
    auto* totals = static_cast<double*>(memory.back());
    std::fill_n(totals, dtypes.size(), 0.0);
    for (size_t i = 0; i < pieces.size(); ++i) totals[pieces[i].tensor] += parts[i];
  };
  return engine::push("gluon_mp_sum_of_squares", engine::facts_of(sums).device_id, arrays, work);
}

}  // namespace gmp::step
