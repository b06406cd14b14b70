#include "parallel/timetable.h"

#include <algorithm>

namespace onnxfit {

Timetable::Timetable(int64_t stages, int64_t microBatches) : microBatches_(microBatches) {
  // A forward pass takes one unit of time, and a backward pass two.
  Ints endTimes(2 * stages * microBatches);
  for (int64_t stage = 0; stage < stages; ++stage) {
    for (int64_t i = 0; i < microBatches; ++i) {
      const bool isWarmUp = i < stages - stage;
      endTimes[indexOf(stage, i, false)] = (isWarmUp ? i : 3 * i) + stage + 1;
      endTimes[indexOf(stage, i, true)] = 3 * i + stages + 2 * (stages - stage);
    }
  }
  Ints order = range(0, std::ssize(endTimes));
  std::ranges::stable_sort(order, {}, [&](int64_t pass) { return endTimes[pass]; });
  slots_ = inversePermutation(order);
}

}  // namespace onnxfit
