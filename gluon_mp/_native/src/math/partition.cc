#include "math/partition.h"

#include "core/lru.h"
#include "core/parallel.h"

namespace gmp {
namespace {

// With this many tasks for each thread, work stealing balances the threads well enough.
constexpr i64 kEnoughWaves = 12;

// Counts 1, 2, ... 8, 10, 12, 14, 16, 20, ...: four steps to each doubling.
i64 next_count(i64 n) {
  i64 step = 1;
  while (8 * step <= n) step *= 2;
  return n / step * step + step;
}

Partition estimate(const Divisible& work, const Triple& parts, i64 threads) {
  return {parts, ceil_div(work.copies * volume(parts), threads) * work.task_time(parts)};
}

Partition search(const Divisible& work, i64 threads) {
  const auto [least, most] = std::pair(work.least, work.most);
  Partition best = estimate(work, least, threads);
  const i64 first_wave = ceil_div(work.copies * volume(least), threads), last_wave = first_wave + 2;
  const auto fits = [&](i64 a, i64 b) {
    return a <= most[0] && b <= most[1] && work.copies * a * b * least[2] <= last_wave * threads;
  };
  for (i64 a = least[0]; fits(a, least[1]); a = next_count(a))
    for (i64 b = least[1]; fits(a, b); b = next_count(b))
      for (i64 waves = first_wave; waves <= last_wave; ++waves) {
        const i64 c =
            std::max(least[2], std::min(waves * threads / (work.copies * a * b), most[2]));
        const Partition trial = estimate(work, {a, b, c}, threads);
        if (trial.time < best.time) best = trial;
      }
  return best;
}

}  // namespace

Partition partition(const char* kernel, std::initializer_list<i64> sizes, const Divisible& work) {
  const i64 threads = thread_count();
  if (threads == 1 || work.copies * volume(work.least) >= kEnoughWaves * threads)
    return estimate(work, work.least, threads);
  static auto& known = *new Lru<Partition>(4096);
  std::string key = kernel + std::to_string(threads);
  key.append(reinterpret_cast<const char*>(sizes.begin()), sizes.size() * sizeof(i64));
  return known.get(key, [&] { return search(work, threads); });
}

}  // namespace gmp
