#include "model/fixed_zeros.h"

#include <algorithm>
#include <cmath>

#include "model/value_patterns.h"

namespace onnxfit {
namespace {

using Use = TensorUses::Use;

/// Training leaves hardly any exact zero, so a small share is proof enough.
constexpr double kLeastScatteredShare = 0.01;
/// A few channels may also have died in training.
constexpr double kLeastChannelShare = 0.1;

/// Weight decay shrinks an unused channel to less than this, and some of it to zero.
constexpr double kDead = 1e-12;

/// Whether a sample has any zero. It spares a dense matrix the full count.
bool showsZeros(const Tensor& value) {
  constexpr int64_t kRun = 32;
  for (const int64_t first : spreadBelow(value.size(), 128)) {
    for (int64_t i = first; i < std::min(first + kRun, value.size()); ++i) {
      if (value.real(i) == 0) return true;
    }
  }
  return false;
}

/// The zeros of a tensor seen as [rows, columns, taps], of which a matrix has one tap.
struct Census {
  explicit Census(const Tensor& value) {
    const Ints axes = longAxesOf(value);
    isRowFilled.resize(value.shape()[axes[0]]);
    isColumnFilled.resize(value.shape()[axes[1]]);
    isTapFilled.resize(value.size() / isRowFilled.size() / isColumnFilled.size());
    int64_t next = 0;
    for (char& row : isRowFilled) {
      for (char& column : isColumnFilled) {
        for (char& tap : isTapFilled) {
          const double size = std::abs(value.real(next++));
          if (size == 0) continue;
          if (size > kDead) row = column = tap = 1;
          ++filled;
          smallest = std::min(smallest, size);
          largest = std::max(largest, size);
        }
      }
    }
  }

  /// Of the elements whose row, column and tap are not all zero or dead.
  double scatteredShare() const {
    const auto count = [](const std::vector<char>& flags) { return static_cast<double>(std::ranges::count(flags, 1)); };
    return 1 - filled / (count(isRowFilled) * count(isColumnFilled) * count(isTapFilled));
  }

  std::vector<char> isRowFilled;
  std::vector<char> isColumnFilled;
  std::vector<char> isTapFilled;
  double filled = 0;
  double smallest = INFINITY;  ///< Of the sizes that are not zero.
  double largest = 0;
};

/// Whether whole channels were pruned. One block of zeros is more likely room for new inputs or outputs to learn in.
bool lacksChannels(const std::vector<char>& isFilled) {
  int gaps = 0;
  for (size_t i = 0; i < isFilled.size(); ++i) gaps += isFilled[i] == 0 && (i == 0 || isFilled[i - 1] != 0) ? 1 : 0;
  return gaps > 1;
}

/// Quantising gives zeros too, but then the steps beside zero are as common. Scales may differ from block to block.
bool isRoundedAlong(const Tensor& matrix, int64_t axis) {
  constexpr int64_t kBlock = 32;
  int64_t zeros = 0;
  int64_t repeats = 0;
  for (const int64_t place : spreadBelow(matrix.shape()[1 - axis], 256)) {
    std::vector<double> sizes = lineOf(matrix, axis, place, kBlock);
    for (double& x : sizes) x = std::abs(x);
    zeros += static_cast<int64_t>(std::erase(sizes, 0.0));
    if (!sizes.empty()) repeats += std::ranges::count(sizes, std::ranges::min(sizes)) - 1;
  }
  return zeros > 0 && 4 * repeats >= zeros;
}

bool isRecurrentBias(const Use& use) {
  const std::string type = use.node->qualifiedType();
  return use.position == 3 && (type == "LSTM" || type == "GRU" || type == "RNN");
}

bool isZeroIn(const Tensor& bias, int64_t first, int64_t end) {
  for (int64_t i = 0; i < bias.size(); ++i) {
    const int64_t column = i % bias.shape()[1];
    if (column >= first && column < end && bias.real(i) != 0) return false;
  }
  return true;
}

}  // namespace

bool isPruned(const Tensor& value, const std::vector<Use>& uses) {
  if (longAxesOf(value).size() < 2 || std::ranges::any_of(uses, isRecurrentBias) || !showsZeros(value)) return false;
  const Census census(value);
  // All zeros, an identity and the like are how a matrix starts.
  if (census.largest <= kDead || census.smallest == census.largest) return false;
  if (census.scatteredShare() >= kLeastScatteredShare) {
    const Tensor matrix =
        value.reshaped({std::ssize(census.isRowFilled), value.size() / std::ssize(census.isRowFilled)});
    return !isRoundedAlong(matrix, 0) && !isRoundedAlong(matrix, 1);
  }
  if (census.filled > (1 - kLeastChannelShare) * static_cast<double>(value.size())) return false;
  // A table's empty rows are tokens that have yet to be learned.
  const bool isTable = std::ranges::any_of(uses, [](const Use& use) { return use.node->type.ends_with("Gather"); });
  return (!isTable && lacksChannels(census.isRowFilled)) || lacksChannels(census.isColumnFilled);
}

Tensor findBiasPadding(const Tensor& value, const std::vector<Use>& uses) {
  if (value.rank() != 2 || uses.empty() || !std::ranges::all_of(uses, isRecurrentBias)) return {};
  const int64_t width = value.shape()[1];
  int64_t end = width;
  // Such a GRU applies its last gate's two biases at different places. Keras then has all six, and they start at zero.
  if (uses[0].node->integer("linear_before_reset", 0) != 0) {
    if (isZeroIn(value, 0, width)) return {};
    if (!isZeroIn(value, width / 6 * 5, width)) end = width / 6 * 5;
  }
  if (!isZeroIn(value, width / 2, end)) return {};
  Tensor mask({DType::Bool, {value.shape()[0], width}});
  for (int64_t i = 0; i < mask.size(); ++i) mask.setInteger(i, i % width >= width / 2 && i % width < end ? 1 : 0);
  return mask;
}

}  // namespace onnxfit
