#include "train/guard.h"

#include <limits>

#include "ir/barrier.h"

namespace onnxfit {
namespace {

Value countUnless(Value isSound) { return total(select(isSound, full(isSound.graph(), {DType::F32, {}}, 0), 1.0)); }

}  // namespace

Value allFinite(Value x) { return equal(total(x - x), 0.0); }  // NOLINT(misc-redundant-expression): NaN unless finite.

// The barriers keep a scalar that many updates wait for from fusing with one that is known later.
UpdateGuard::UpdateGuard(Value condition) : proceeds_(behindBarrier(condition)) {}

void UpdateGuard::alsoRequire(Value condition) { proceeds_ = behindBarrier(proceeds_ & condition); }

void UpdateGuard::protect(const std::string& weight, std::span<NamedValue> updates, std::span<const Value> old,
                          Value isUnused) {
  if (old.empty() || old[0].size() == 0) return;
  // One comparison tests them all, and the step's condition too.
  Value sum = updates[0].value;
  for (const NamedValue& update : updates.subspan(1)) sum = sum + update.value;
  const Value infinity = full(sum.graph(), {sum.dtype(), {}}, std::numeric_limits<double>::infinity());
  const Value isSound = less(abs(sum), behindBarrier(select(proceeds_, infinity, 0.0)));
  for (size_t i = 0; i < updates.size(); ++i) updates[i].value = select(isSound, updates[i].value, old[i]);
  const Value faults = countUnless(isUnused ? isSound | isUnused : isSound);
  if (const auto [entry, isNew] = faults_.try_emplace(weight, faults); !isNew) entry->second = entry->second + faults;
}

Value gradientLimit(Value rate) {
  const bool isWide = rate.dtype() == DType::F64;
  const double largestMove = isWide ? 1e290 : 1e30;
  return select(less(rate, largestMove), minimum(largestMove / maximum(rate, 1.0), isWide ? 1e153 : 1e19), 0.0);
}

Value UpdateGuard::screen(const std::string& weight, Value gradient, Value limit) {
  const Value isSound = less(abs(gradient), behindBarrier(select(proceeds_, limit, 0.0)));
  faults_[weight] = countUnless(isSound);
  return select(isSound, gradient, 0.0);
}

Value UpdateGuard::gate(const std::string& weight, Value condition) {
  const Value isOpen = behindBarrier(proceeds_ & condition);
  faults_[weight] = countUnless(isOpen);
  return isOpen;
}

}  // namespace onnxfit
