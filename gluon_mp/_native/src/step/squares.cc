// The sum of squares of each of many arrays, in one engine call.
#include "step/engine.h"
#include "step/pieces.h"

namespace gmp::step {

// Fills `sums`, an array of `count` doubles. Returns MXNet's status code, which is zero or
// negative, or one more than the position of an array that the kernels cannot take.
GMP_EXPORT int gmp_sum_of_squares(const engine::Handle* handles, int count, engine::Handle sums) {
  std::vector<engine::Facts> facts;
  int64_t size = 0;
  for (int i = 0; i < count; ++i) {
    if (!facts.emplace_back(engine::facts_of(handles[i])).is_readable()) return i + 1;
    size += facts.back().size();
  }
  std::vector<engine::Handle> arrays(handles, handles + count);
  arrays.push_back(sums);
  const auto work = [facts = std::move(facts)](const engine::Memories& memory) {
    std::vector<Piece> pieces;
    for (size_t i = 0; i < facts.size(); ++i) {
      cut(i, facts[i].sparse ? memory[i].row_count * facts[i].row_size() : facts[i].size(), pieces);
    }
    std::vector<double> parts(pieces.size());
    for_pieces(pieces, [&](size_t i, const Piece& piece) {
      parts[i] = sum_of_squares(memory[piece.tensor].data, facts[piece.tensor].dtype, piece);
    });
    auto* totals = static_cast<double*>(memory.back().data);
    std::fill_n(totals, facts.size(), 0.0);
    for (size_t i = 0; i < pieces.size(); ++i) totals[pieces[i].tensor] += parts[i];
  };
  return engine::push("gluon_mp_sum_of_squares", engine::facts_of(sums).device_id, arrays, work,
                      size <= kBrief);
}

}  // namespace gmp::step
