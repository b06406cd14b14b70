#include "backends/cpu/lookup.h"

#include <array>
#include <bit>
#include <numeric>

namespace onnxfit::cpu {

std::span<const IndexSorter::Entry> IndexSorter::sort(const int64_t* indices, std::byte* scratch) const {
  auto* first = reinterpret_cast<Entry*>(scratch);
  size_t kept = 0;
  for (int64_t position = 0; position < count_; ++position) {
    first[kept] = {indices[position], position};
    kept += isInside(indices[position], rows_) ? 1 : 0;
  }
  std::span<Entry> entries(first, kept);
  std::span<Entry> spare(first + count_, kept);
  // Skip the sort for bags and coalesced rows, which come in order.
  if (std::ranges::is_sorted(entries, {}, &Entry::row)) return entries;

  constexpr int64_t kWidestDigit = 11;  // Its counters still fit in the L1 cache.
  const auto bits = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(rows_ - 1)));
  const int64_t width = ceilDiv(bits, ceilDiv(bits, kWidestDigit));
  const int64_t digits = int64_t{1} << width;
  std::array<int64_t, 1 << kWidestDigit> places;  // NOLINT(*-member-init): each pass clears what it uses.
  for (int64_t shift = 0; shift < bits; shift += width) {
    const auto digitOf = [=](const Entry& entry) { return (entry.row >> shift) & (digits - 1); };
    std::fill_n(places.begin(), digits, 0);
    for (const Entry& entry : entries) ++places[digitOf(entry)];
    std::exclusive_scan(places.begin(), places.begin() + digits, places.begin(), int64_t{0});
    for (const Entry& entry : entries) spare[places[digitOf(entry)]++] = entry;
    std::swap(entries, spare);
  }
  return entries;
}

}  // namespace onnxfit::cpu
