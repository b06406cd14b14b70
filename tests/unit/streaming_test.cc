#include "data/streaming.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "base/checksum.h"
#include "data/dataset.h"
#include "data/order.h"

namespace onnxfit {
namespace {

constexpr int64_t kLong = kLargestHeldBytes / 8 + 1000;

/// 0, factor, 2 * factor and so on.
Tensor multiples(int64_t count, int64_t factor) {
  return makeStreamed({DType::I64, {count}}, [&](int64_t first, int64_t length) {
    Tensor part({DType::I64, {length}});
    for (int64_t i = 0; i < length; ++i) part.setInteger(i, (first + i) * factor);
    return part;
  });
}

TEST(ExampleOrder, ALongOneHasEachExampleOnceAndMixesThemAll) {
  constexpr int64_t kCount = 300'001;
  Ints order = ExampleOrder(kCount, 1, 0).slice(0, kCount + 5);
  EXPECT_EQ(ExampleOrder(kCount, 1, 0).slice(7, 3), sublist(order, 7, 10));
  EXPECT_NE(ExampleOrder(kCount, 1, 1).slice(7, 3), sublist(order, 7, 10));
  Ints tenths(10);
  for (int64_t i = 0; i < 10'000; ++i) ++tenths[order[i] * 10 / kCount];
  EXPECT_THAT(tenths, testing::Each(testing::AllOf(testing::Gt(880), testing::Lt(1120))));
  std::sort(order.begin(), order.end());
  EXPECT_TRUE(order == range(0, kCount));
}

TEST(Streaming, ASweepLosesNothingWhereverTheArrayLies) {
  const Tensor streamed = multiples(kLong, 1);
  const Tensor held = Tensor::ofInts(streamed.type(), range(0, kLong));
  ASSERT_TRUE(isStreamed(streamed));
  ASSERT_FALSE(isStreamed(held));
  for (const Tensor& array : {streamed, held}) {
    EXPECT_EQ(sweptChecksum(array, 5), checksum(held.bytes(), 5));
    EXPECT_EQ(findPosition(array, [&](int64_t i) { return array.integer(i) != i; }), std::nullopt);
  }
}

TEST(Streaming, RaggedExamplesAreReadFromTheFile) {
  Dataset data("", {{"values", multiples(2 * kLong, 1)}, {"offsets", multiples(kLong, 2)}},
               {{.offsets = "offsets", .values = {"values"}, .hasLastOffset = false}});
  const Ints examples = {kLong - 1, 3};
  data.prefetch(examples);
  const NamedTensors batch = data.batch(examples);
  EXPECT_EQ(batch.at("offsets").integers(), Ints({60, 62}));
  EXPECT_EQ(sublist(batch.at("values").integers(), 60, 64), Ints({2 * kLong - 2, 2 * kLong - 1, 6, 7}));
}

}  // namespace
}  // namespace onnxfit
