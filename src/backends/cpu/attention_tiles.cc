#include "backends/cpu/attention_tiles.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/simd/tiles.h"
#include "ir/attention.h"

namespace onnxfit::cpu {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();
/// Queries whose scores exist at once in the backward pass. It is the depth of the products that give dk and dv.
constexpr int64_t kBlockQueries = 64;
/// With this many keys in a block, the packed keys and values, the scores, dk and dv all fit in the L2 cache.
constexpr int64_t kMostBlockKeys = 288;
constexpr int64_t kLineFloats = 16;

using StripStatistics = std::array<SoftmaxStatistics, TileRoutines::kMostStripRows>;

class Tiles final : public AttentionTiles {
 public:
  Tiles(const KernelSpec& spec, int threads)
      : tiles_(tileRoutines(factorsOf(spec.node))),
        terms_(spec, threads),
        isBackward_(isAttentionGrad(spec.node.op)),
        isGuarded_(spec.node.attributes.integer("guarded") != 0),
        scale_(static_cast<float>(spec.node.attributes.real("scale"))),
        boost_(terms_.drops() ? static_cast<float>(spec.node.attributes.real("boost")) : 1),
        threads_(threads),
        keyDepth_(spec.node.operands[kK].dim(3)),
        valueDepth_(spec.node.operands[kV].dim(3)),
        blockKeys_(roundUp(ceilDiv(terms_.keys(), ceilDiv(terms_.keys(), kMostBlockKeys)), tiles_.panelColumns)),
        // An odd number of cache lines, so that a column does not fall into one cache set.
        scoreStride_(roundUp(blockKeys_, 2 * kLineFloats) + kLineFloats) {
    const Ints sizes = {
        tiles_.packedSize(keyDepth_, blockKeys_),
        isBackward_ ? tiles_.packedSize(valueDepth_, blockKeys_) : tiles_.packedSize(blockKeys_, valueDepth_),
        tiles_.packedSize(blockKeys_, keyDepth_),
        tiles_.packedSize(kBlockQueries, std::max(keyDepth_, valueDepth_)),
        kBlockQueries * scoreStride_,
        kBlockQueries * scoreStride_,
        terms_.queries(),
        tiles_.multipliesPairs ? kBlockQueries * TileRoutines::kGroupRows : 0};
    for (size_t part = 0; part < kParts; ++part)
      offsets_[part + 1] = offsets_[part] + roundUp(sizes[part], kLineFloats);
  }

  int64_t scratchBytes() const override {
    return terms_.scratchBytes() + threads_ * offsets_.back() * int64_t{sizeof(float)};
  }

  const TermRows& terms() const override { return terms_; }

  void compute(const Head& head, const KernelArguments& arguments, int thread) const override {
    for (int64_t first = 0; first < head.keys.size(); first += blockKeys_) {
      const Block block(*this, arguments, thread, head, {first, std::min(first + blockKeys_, head.keys.size())});
      isBackward_ ? backward(block) : forward(block);
    }
  }

 private:
  /// The parts of a thread's scratch memory.
  enum Part : size_t {
    kKeysAcross,
    kValues,
    kKeysDown,
    kQueries,
    kScores,
    kDScores,
    kWeightedSums,
    kPackedScores,
    kParts
  };

  /// Some of a head's keys. From here on, queries and keys are counted as the head's tensors have them.
  struct Block {
    Block(const Tiles& kernel, const KernelArguments& arguments, int thread, const Head& head, KeyRange keys)
        : kernel(kernel),
          terms(kernel.terms_, arguments, thread),
          head(head),
          keys(keys),
          survey(kernel.terms_.visibleKeys(arguments, head.example, head.index)),
          scratch(reinterpret_cast<float*>(arguments.scratch + kernel.terms_.scratchBytes()) +
                  thread * kernel.offsets_.back()) {}

    int64_t rowStride(Role role) const { return head.tensors[role].rowStride; }
    float* row(Role role, int64_t row) const { return head.tensors[role].start + row * rowStride(role); }
    Matrix rowsFrom(Role role, int64_t first) const {
      return {row(role, first), rowStride(role), head.tensors[role].columnStride};
    }
    float* part(Part part) const { return scratch + kernel.offsets_[part]; }
    float* score(Part tile, int64_t row, int64_t key) const {
      return part(tile) + row * kernel.scoreStride_ + (key - keys.begin);
    }

    int64_t positionOf(int64_t query) const {
      return head.queryPositions != nullptr ? head.queryPositions[query] : query;
    }
    const VisibleKeys& surveyed(int64_t query) const { return survey[positionOf(query) * kernel.terms_.queryStride()]; }
    KeyRange visibleKeys(int64_t query) const {
      const KeyRange positions = KeyRange{surveyed(query).begin, surveyed(query).end}.within(head.keys);
      return {positions.begin - head.keys.begin, positions.end - head.keys.begin};
    }

    const Tiles& kernel;
    mutable TermRows::Reader terms;
    const Head& head;
    KeyRange keys;
    const VisibleKeys* survey;
    float* scratch;
  };

  /// Some neighbouring queries, and what they need of a block.
  struct Queries {
    int64_t first;
    int64_t count;
    KeyRange keys;
    bool isFirstBlock;
    bool isLastBlock;
  };

  Queries queriesFrom(const Block& block, int64_t first, int64_t most) const {
    const int64_t count = std::min(most, block.head.queries - first);
    KeyRange visible = block.visibleKeys(first);
    for (int64_t i = 1; i < count; ++i) visible = visible.hull(block.visibleKeys(first + i));
    KeyRange keys = visible.within(block.keys);
    if (keys.size() > 0) {
      // Tiles start with a panel, and are fastest in whole vectors.
      keys.begin -= keys.begin % tiles_.panelColumns;
      keys.end = std::min(keys.begin + roundUp(keys.size(), kLineFloats), block.keys.end);
    }
    return {first, count, keys, visible.begin >= block.keys.begin, visible.end <= block.keys.end};
  }

  /// A head's rows are short and far apart, which the processor cannot foresee. So a strip's products fetch the rows of
  /// a later strip, or if the head is soon done, the same rows of the next head.
  struct Ahead {
    Ahead(const Block& block, const Queries& strip, std::initializer_list<Role> roles) {
      const Tiles& kernel = block.kernel;
      const bool isShort = block.head.keys.size() <= kernel.blockKeys_;
      for (const Role role : roles) {
        if (!isShort && hasRowForEachKey(role)) continue;
        const Head::Rows& own = block.head.tensors[role];
        const float* row = block.row(role, strip.first) + (isShort ? own.nextHead : 2 * strip.count * own.rowStride);
        for (int64_t i = 0; i < strip.count && count < rows.size(); ++i)
          rows[count++] = {row + i * own.rowStride, kernel.keyDepth_};
      }
    }

    std::span<const Upcoming> upcoming() const { return {rows.data(), count}; }

    std::array<Upcoming, 24> rows;
    size_t count = 0;
  };

  /// Rows of `tile`, from `tileRow` on, = the strip's rows of `left` x a packed, transposed block.
  void multiplyAcross(const Block& block, const Queries& strip, Part tile, int64_t tileRow, Role left, Part right,
                      int64_t depth, std::initializer_list<Role> fetched) const {
    const float* packed = block.part(right) + tiles_.packedSize(depth, strip.keys.begin - block.keys.begin);
    tiles_.multiply({block.rowsFrom(left, strip.first), packed, strip.count, strip.keys.size(), depth,
                     block.score(tile, tileRow, strip.keys.begin), scoreStride_, nullptr,
                     Ahead(block, strip, fetched).upcoming()});
  }

  /// The strip's rows of `result` += rows of `tile`, from `tileRow` on, x a packed block.
  void multiplyDown(const Block& block, const Queries& strip, Role result, Part tile, int64_t tileRow, Part right,
                    int64_t columns, std::initializer_list<Role> fetched) const {
    const Matrix left = {block.score(tile, tileRow, strip.keys.begin), scoreStride_, 1};
    float* sums = block.row(result, strip.first);
    tiles_.multiply({left, block.part(right), strip.count, columns, strip.keys.size(), sums, block.rowStride(result),
                     strip.isFirstBlock ? nullptr : sums, Ahead(block, strip, fetched).upcoming(),
                     strip.keys.begin - block.keys.begin, block.keys.size()});
  }

  /// Calls `body(first query, the keys that it sees, rows)` for each run of a strip's queries that share their terms.
  template <class Body>
  void forEachRun(const Block& block, const Queries& strip, KeyRange keys, const Body& body) const {
    for (int64_t first = strip.first, end = first + strip.count, next = 0; first < end; first = next) {
      const KeyRange seen = block.visibleKeys(first).within(keys);
      const bool isPlain = block.surveyed(first).isPlain;
      const auto isAlike = [&](int64_t query) {
        return isPlain && block.surveyed(query).isPlain && block.visibleKeys(query).within(keys) == seen;
      };
      next = !terms_.drops() && terms_.queryStride() == 0 ? end : first + 1;
      while (next < end && !terms_.drops() && isAlike(next)) ++next;
      const RowIndex row = {block.head.example, block.head.index, block.positionOf(first)};
      const KeyRange positions = {block.head.keys.begin + seen.begin, block.head.keys.begin + seen.end};
      const ScoreMask mask =
          isPlain ? ScoreMask{} : ScoreMask{block.terms.bias(row, positions), block.terms.shown(row, positions)};
      body(first, seen,
           ScoreRows{next - first, seen.size(), scoreStride_, scale_, mask, block.terms.kept(row, positions), boost_});
    }
  }

  static void clearOutside(const Block& block, Part tile, int64_t top, int64_t rows, KeyRange seen, KeyRange all) {
    for (int64_t row = top; row < top + rows && seen != all; ++row) {
      std::fill(block.score(tile, row, all.begin), block.score(tile, row, seen.begin), 0.0F);
      std::fill(block.score(tile, row, seen.end), block.score(tile, row, all.end), 0.0F);
    }
  }

  /// Rescales what earlier blocks have summed for a query to its new maximum, and returns their rescaled total.
  float shrinkEarlierBlocks(const Block& block, int64_t query, float largest) const {
    const float before = *block.row(kRowMax, query);
    if (!(largest > before)) return *block.row(kRowSum, query);
    const float factor = std::exp(before - largest);
    rows_.scaleBy(block.row(kY, query), factor, valueDepth_);
    return *block.row(kRowSum, query) * factor;
  }

  void forwardStrip(const Block& block, const Queries& strip) const {
    multiplyAcross(block, strip, kScores, 0, kQ, kKeysAcross, keyDepth_, {kQ, kK});
    StripStatistics statistics;
    for (int64_t i = 0; i < strip.count; ++i) {
      statistics[i].largest = strip.isFirstBlock ? kMasked : *block.row(kRowMax, strip.first + i);
    }
    forEachRun(block, strip, strip.keys, [&](int64_t query, KeyRange seen, const ScoreRows& scores) {
      const int64_t i = query - strip.first;
      rows_.attentionWeights(block.score(kScores, i, seen.begin), scores, &statistics[i]);
      clearOutside(block, kScores, i, scores.rows, seen, strip.keys);
    });
    for (int64_t i = 0, query = strip.first; i < strip.count; ++i, ++query) {
      if (!strip.isFirstBlock) statistics[i].total += shrinkEarlierBlocks(block, query, statistics[i].largest);
      *block.row(kRowMax, query) = statistics[i].largest;
      *block.row(kRowSum, query) = statistics[i].total;
    }
    multiplyDown(block, strip, kY, kScores, 0, kValues, valueDepth_, {kY, kV});
    if (!strip.isLastBlock) return;
    for (int64_t query = strip.first; query < strip.first + strip.count; ++query) {
      rows_.scaleBy(block.row(kY, query), boost_ / statisticsOf(block, query).total, valueDepth_);
    }
  }

  void forward(const Block& block) const {
    const KeyRange keys = block.keys;
    tiles_.packPanels(block.part(kKeysAcross), block.rowsFrom(kK, keys.begin).transposed(), keyDepth_, keys.size());
    tiles_.packPanels(block.part(kValues), block.rowsFrom(kV, keys.begin), keys.size(), valueDepth_);
    for (int64_t first = 0; first < block.head.queries; first += tiles_.stripRows) {
      const Queries strip = queriesFrom(block, first, tiles_.stripRows);
      if (strip.keys.size() > 0) forwardStrip(block, strip);
    }
  }

  /// With {guarded}, a row of -inf scores gets statistics that make its weights 0.
  SoftmaxStatistics statisticsOf(const Block& block, int64_t query) const {
    const float largest = *block.row(kRowMax, query);
    return isGuarded_ && largest == kMasked ? SoftmaxStatistics{0, 1}
                                            : SoftmaxStatistics{largest, *block.row(kRowSum, query)};
  }

  /// Fills a strip's rows of both tiles, with the weights and the products' gradient, and adds to its dq.
  void backwardStrip(const Block& block, const Queries& tile, const Queries& strip) const {
    const int64_t top = strip.first - tile.first;
    if (strip.keys.size() > 0) {
      multiplyAcross(block, strip, kScores, top, kQ, kKeysAcross, keyDepth_, {kQ, kK, kV});
      multiplyAcross(block, strip, kDScores, top, kDy, kValues, valueDepth_, {kDy, kY});
    }
    float* weightedSums = block.part(kWeightedSums);
    for (int64_t query = strip.first; strip.isFirstBlock && query < strip.first + strip.count; ++query) {
      weightedSums[query] = rows_.dot(block.row(kY, query), block.row(kDy, query), valueDepth_);
    }
    // A strip's range is rounded, and may reach beyond the tile's.
    const KeyRange read = strip.keys.size() > 0 ? tile.keys.hull(strip.keys) : tile.keys;
    StripStatistics statistics;
    for (int64_t i = 0; i < strip.count; ++i) statistics[i] = statisticsOf(block, strip.first + i);
    forEachRun(block, strip, tile.keys, [&](int64_t query, KeyRange seen, const ScoreRows& scores) {
      const int64_t i = query - tile.first;
      rows_.attentionGrad(block.score(kScores, i, seen.begin), block.score(kDScores, i, seen.begin), scores,
                          &statistics[i - top], weightedSums + query);
      for (const Part part : {kScores, kDScores}) clearOutside(block, part, i, scores.rows, seen, read);
    });
    // A lone key's scores have no gradient, but dy . v - dy . y would leave rounding errors for q and k to magnify.
    for (int64_t i = 0; i < strip.count; ++i) {
      const KeyRange seen = block.visibleKeys(strip.first + i);
      if (seen.size() == 1 && seen.within(block.keys) == seen) *block.score(kDScores, top + i, seen.begin) = 0;
    }
    if (strip.keys.size() > 0) multiplyDown(block, strip, kDq, kDScores, top, kKeysDown, keyDepth_, {kDq, kDk, kDv});
  }

  /// The rows of `result` = the transposed tile x its queries' rows of `right`, plus what they hold unless `isFirst`.
  void sumOverQueries(const Block& block, const Queries& tile, Role result, Part left, Role right, int64_t columns,
                      bool isFirst) const {
    tiles_.packPanels(block.part(kQueries), block.rowsFrom(right, tile.first), tile.count, columns);
    // Pairs must be packed, and that is done for several strips at once.
    const int64_t group = tiles_.multipliesPairs ? TileRoutines::kGroupRows : tiles_.stripRows;
    int64_t blind = 0;  // The queries that see none of the keys that are left.
    for (int64_t first = tile.keys.begin; first < tile.keys.end; first += group) {
      while (blind + 1 < tile.count && block.visibleKeys(tile.first + blind).end <= first) ++blind;
      const int64_t top = blind / 2 * 2;
      const int64_t keys = std::min(group, tile.keys.end - first);
      const Matrix scores = {block.score(left, top, first), 1, scoreStride_};
      if (tiles_.multipliesPairs) tiles_.packStrips(block.part(kPackedScores), scores, keys, tile.count - top);
      for (int64_t key = 0; key < keys; key += tiles_.stripRows) {
        float* sums = block.row(result, first + key);
        tiles_.multiply({tiles_.multipliesPairs ? tiles_.stripOf(block.part(kPackedScores), key, 0) : scores,
                         block.part(kQueries),
                         std::min(tiles_.stripRows, keys - key),
                         columns,
                         tile.count - top,
                         sums,
                         block.rowStride(result),
                         isFirst ? nullptr : sums,
                         {},
                         top,
                         tile.count});
      }
    }
  }

  void clearGradients(const Block& block, KeyRange keys) const {
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      std::fill_n(block.row(kDk, key), keyDepth_, 0.0F);
      std::fill_n(block.row(kDv, key), valueDepth_, 0.0F);
    }
  }

  void backward(const Block& block) const {
    const KeyRange keys = block.keys;
    tiles_.packPanels(block.part(kKeysAcross), block.rowsFrom(kK, keys.begin).transposed(), keyDepth_, keys.size());
    tiles_.packPanels(block.part(kValues), block.rowsFrom(kV, keys.begin).transposed(), valueDepth_, keys.size());
    tiles_.packPanels(block.part(kKeysDown), block.rowsFrom(kK, keys.begin), keys.size(), keyDepth_);
    bool isFirst = true;
    for (int64_t first = 0; first < block.head.queries; first += kBlockQueries) {
      const Queries tile = queriesFrom(block, first, kBlockQueries);
      if (tile.keys.size() == 0) continue;
      for (int64_t query = first; query < first + tile.count; query += tiles_.stripRows) {
        backwardStrip(block, tile, queriesFrom(block, query, std::min(tiles_.stripRows, first + tile.count - query)));
      }
      if (isFirst) {
        clearGradients(block, {keys.begin, tile.keys.begin});
        clearGradients(block, {tile.keys.end, keys.end});
      }
      sumOverQueries(block, tile, kDv, kScores, kDy, valueDepth_, isFirst);
      sumOverQueries(block, tile, kDk, kDScores, kQ, keyDepth_, isFirst);
      isFirst = false;
    }
    if (isFirst) clearGradients(block, keys);
  }

  const TileRoutines& tiles_;
  const RowRoutines& rows_ = rowRoutines();
  TermRows terms_;
  bool isBackward_;
  bool isGuarded_;
  float scale_;
  float boost_;
  int threads_;
  int64_t keyDepth_;
  int64_t valueDepth_;
  int64_t blockKeys_;
  int64_t scoreStride_;
  std::array<int64_t, kParts + 1> offsets_{};
};

}  // namespace

std::vector<size_t> slotsByRole(const Node& attention) {
  std::vector<size_t> slots;
  for (size_t i = 0; i < countAttentionTensors(attention.op); ++i) slots.push_back(i);
  for (size_t i = 0; i < attention.types.size(); ++i) slots.push_back(attention.operands.size() + i);
  return slots;
}

std::unique_ptr<AttentionTiles> AttentionTiles::make(const KernelSpec& spec, int threads) {
  return std::make_unique<Tiles>(spec, threads);
}

}  // namespace onnxfit::cpu
