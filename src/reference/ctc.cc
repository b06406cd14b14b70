// The forward-backward algorithm, in logarithms. An alignment passes through the states blank, label 0, blank, label 1
// and so on, and ends in a blank.
#include <algorithm>
#include <cmath>

#include "reference/families.h"

namespace onnxfit::reference {
namespace {

using Table = std::vector<std::vector<double>>;  // By frame and state.

double logAdd(double a, double b) {
  if (std::isinf(a) && a < 0) return b;
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

/// The sum over the alignments that reach each state at each frame, without that frame's own emission.
Table reach(const Table& emissions, const Ints& labels) {
  const size_t states = 2 * labels.size() + 1;
  Table sums(emissions.size() + 1, std::vector<double>(states, -INFINITY));
  std::fill_n(sums[0].begin(), std::min<size_t>(states, 2), 0);
  for (size_t t = 0; t < emissions.size(); ++t) {
    for (size_t from = 0; from < states; ++from) {
      const bool maySkip = from % 2 == 1 && from + 2 < states && labels[from / 2] != labels[from / 2 + 1];
      for (size_t to = from; to < std::min(from + (maySkip ? 3 : 2), states); ++to)
        sums[t + 1][to] = logAdd(sums[t + 1][to], sums[t][from] + emissions[t][from]);
    }
  }
  return sums;
}

}  // namespace

Tensors evaluateCtc(const Node& node, const Tensors& operands) {
  const Shape& shape = operands[0].shape();
  Tensor losses(node.types[0]);
  Tensor occupancy({DType::F64, shape});
  for (int64_t n = 0; n < shape[0]; ++n) {
    Ints labels;
    for (int64_t i = 0; i + 1 < shape[2] && operands[1].integer(n * (shape[2] - 1) + i) >= 0; ++i)
      labels.push_back(operands[1].integer(n * (shape[2] - 1) + i));
    const int64_t frames = std::clamp<int64_t>(operands[2].integer(n), 0, shape[1]);
    const int64_t states = 2 * std::ssize(labels) + 1;
    const auto place = [&](int64_t t, int64_t s) { return (n * shape[1] + t) * shape[2] + s % 2 * (s / 2 + 1); };
    Table emissions(frames, std::vector<double>(states));
    Table mirrored = emissions;
    for (int64_t i = 0; i < frames * states; ++i) {
      const auto [t, s] = std::div(i, states);
      emissions[t][s] = mirrored[frames - 1 - t][states - 1 - s] = operands[0].real(place(t, s));
    }
    const Table before = reach(emissions, labels);
    const Table after = reach(mirrored, {labels.rbegin(), labels.rend()});
    // The last blank is reached from itself and from the last label, which are the two ways to end.
    const double all = before.back().back();
    losses.setReal(n, -all);
    for (int64_t i = 0; i < frames * states && !std::isinf(all); ++i) {
      const auto [t, s] = std::div(i, states);
      const double share = std::exp(before[t][s] + emissions[t][s] + after[frames - 1 - t][states - 1 - s] - all);
      occupancy.setReal(place(t, s), occupancy.real(place(t, s)) + share);
    }
  }
  return {losses, occupancy.converted(operands[0].dtype())};
}

}  // namespace onnxfit::reference
