// Softmax, cross-entropy and layer norm. A block takes a row, whose later passes find it in the cache.
#include <algorithm>
#include <bit>

#include "backends/cuda/kernel_text.h"
#include "backends/cuda/lowering.h"
#include "base/error.h"

namespace onnxfit::cuda {
namespace {

Strided asRows(const Strided& x) { return x.reshaped({elementCount(x.shape, 0, x.rank() - 1), x.shape.back()}); }

constexpr int64_t kColumnsInPack = 4;

bool liesInPacks(const Strided& rows) {
  return rows.shape[1] % kColumnsInPack == 0 && rows.strides[1] == 1 && rows.strides[0] % kColumnsInPack == 0 &&
         rows.alignment() >= kColumnsInPack * byteSize(rows.dtype);
}

/// Runs `lines` for each `row`, with these names for the operands and results. `sumOf` and `maxOf` combine a function
/// of the column over the row, and `writeRow` stores one in the first result. A thread takes a pack of columns at a
/// time, whose loads the compiler joins since it knows their alignment.
void forEachRow(const Site& site, const std::vector<std::string_view>& operands,
                const std::vector<std::string_view>& results, const std::string& lines) {
  constexpr int64_t kColumnsPerThread = 8;
  const Shape shape = asRows(site.in[0]).shape;
  const auto threads =
      static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(shape[1] / kColumnsPerThread, 32, 512)));
  const Strided first = asRows(site.out[0]);
  const bool isPacked = liesInPacks(asRows(site.in[0])) && (first.shape != shape || liesInPacks(first));
  KernelText text(site.routine);
  for (size_t i = 0; i < operands.size(); ++i) {
    const Strided rows = asRows(site.in[i]);
    text.read(operands[i], rows, isPacked && liesInPacks(rows) ? kColumnsInPack : 1);
  }
  for (size_t i = 0; i < results.size(); ++i) text.write(results[i], asRows(site.out[i]));
  text.computeIn(site.dtype()).constant("kColumns", shape[1]).constant("kThreads", threads);
  text.constant("kPack", isPacked ? kColumnsInPack : 1);
  text.code(
      fmt::format("using Written = Pack<{}, kPack>;\nconst auto result = {};", storedType(first.dtype), results[0]));
  text.code(R"(
    const Index row = block;
    const bool isFirst = threadIdx.x == 0;
    const auto writeRow = [=](auto value) {
      for (Index c = threadIdx.x * kPack; c < kColumns; c += kThreads * kPack) {
        Written pack;
#pragma unroll
        for (int v = 0; v < kPack; ++v) pack.at[v] = T(value(c + v));
        *(Written*)&result(row, c) = pack;
      }
    };
    const auto reduce = [=](T total, auto combine, auto term) {
      for (Index c = threadIdx.x * kPack; c < kColumns; c += kThreads * kPack) {
#pragma unroll
        for (int v = 0; v < kPack; ++v) total = combine(total, T(term(c + v)));
      }
      return acrossThreads<kThreads, kThreads, 1>(total, combine);
    };
    const auto sumOf = [=](auto term) { return reduce(0, COMBINE(do_add), term); };
    const auto maxOf = [=](auto term) { return reduce(-infinity(), COMBINE(do_max), term); };)");
  text.code(lines).launch(shape[0], threads);
}

constexpr const char* kExponentials = R"(
  const T largest = maxOf([=](Index c) { return T(x(row, c)); });
  const T total = sumOf([=](Index c) { return exp(T(x(row, c)) - largest); });)";

void lowerSoftmax(const Site& site) {
  forEachRow(site, {"x"}, {"y"}, std::string(kExponentials) + R"(
    writeRow([=](Index c) { return exp(T(x(row, c)) - largest) / total; });)");
}

void lowerSoftmaxGrad(const Site& site) {
  forEachRow(site, {"y", "dy"}, {"dx"}, R"(
    const T along = sumOf([=](Index c) { return T(y(row, c)) * T(dy(row, c)); });
    writeRow([=](Index c) { return T(y(row, c)) * (T(dy(row, c)) - along); });)");
}

void lowerCrossEntropy(const Site& site) {
  forEachRow(site, {"x", "labels"}, {"losses", "logSumExp"}, std::string(kExponentials) + R"(
    if (!isFirst) return;
    const i64 label = labels(row, 0);
    logSumExp(row, 0) = largest + log(total);
    losses(row, 0) = label >= 0 && label < kColumns ? largest - T(x(row, label)) + log(total) : T(0);)");
}

void lowerCrossEntropyGrad(const Site& site) {
  forEachRow(site, {"x", "labels", "logSumExp", "dLosses"}, {"dx"}, R"(
    const i64 label = labels(row, 0);
    const T shift = logSumExp(row, 0), factor = dLosses(row, 0);
    const bool counts = label >= 0 && label < kColumns;
    writeRow([=](Index c) { return counts ? (exp(T(x(row, c)) - shift) - T(c == label)) * factor : T(0); });)");
}

void lowerLayerNorm(const Site& site) {
  const auto epsilon = std::bit_cast<int64_t>(site.node.attributes.real("epsilon"));
  forEachRow(site, {"x", "scale", "bias"}, {"y", "means", "inverses"},
             fmt::format("const T epsilon = __longlong_as_double({}LL);", epsilon) + R"(
    const T mean = sumOf([=](Index c) { return T(x(row, c)); }) / kColumns;
    const auto centred = [=](Index c) { return T(x(row, c)) - mean; };
    const T inverse = 1 / sqrt(sumOf([=](Index c) { return centred(c) * centred(c); }) / kColumns + epsilon);
    writeRow([=](Index c) { return centred(c) * inverse * T(scale(0, c)) + T(bias(0, c)); });
    if (isFirst) means(row, 0) = mean, inverses(row, 0) = inverse;)");
}

void lowerLayerNormGrad(const Site& site) {
  const std::vector<Strided>& in = site.in;
  addLoop(site.routine, {.shape = in[0].shape,
                         .reads = {in[0], in[2], in[3], in[4]},
                         .totals = {{site.out[1], "x3 * ((x0 - x1) * x2)"}, {site.out[2], "x3"}},
                         .axes = {0}});
  forEachRow(site, {"x", "scale", "means", "inverses", "dy"}, {"dx"}, R"(
    const T mean = means(row, 0), inverse = inverses(row, 0);
    const auto normal = [=](Index c) { return (T(x(row, c)) - mean) * inverse; };
    const auto dNormal = [=](Index c) { return T(dy(row, c)) * T(scale(0, c)); };
    const T shift = sumOf(dNormal) / kColumns;
    const T along = sumOf([=](Index c) { return dNormal(c) * normal(c); }) / kColumns;
    writeRow([=](Index c) { return (dNormal(c) - shift - normal(c) * along) * inverse; });)");
}

}  // namespace

void lowerRows(const Site& site) {
  switch (site.node.op) {
    case Op::Softmax: return lowerSoftmax(site);
    case Op::SoftmaxGrad: return lowerSoftmaxGrad(site);
    case Op::CrossEntropy: return lowerCrossEntropy(site);
    case Op::CrossEntropyGrad: return lowerCrossEntropyGrad(site);
    case Op::LayerNorm: return lowerLayerNorm(site);
    default: return lowerLayerNormGrad(site);
  }
}

}  // namespace onnxfit::cuda
