// Attention, a few query rows at a time, so that scores never leave the cache and none is stored for the backward pass.
#include <algorithm>
#include <array>
#include <limits>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/simd/tiles.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {
namespace {

// The slots of AttentionGrad. Attention's are the first seven.
enum Slot : size_t { kQ, kK, kV, kBias, kY, kRowMax, kRowSum, kDy, kDq, kDk, kDv, kSlots };

constexpr float kMasked = -std::numeric_limits<float>::infinity();
/// Query rows whose scores exist at once. It is the depth of the products that give dk and dv.
constexpr int64_t kBlockRows = 64;

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const KernelSpec& spec, int threads)
      : strides_(spec.strides),
        isBackward_(spec.node.op == Op::AttentionGrad),
        isGuarded_(spec.node.attributes.integer("guarded") != 0),
        scale_(static_cast<float>(spec.node.attributes.real("scale"))),
        threads_(threads),
        batch_(spec.node.operands[kQ].dim(0)),
        heads_(spec.node.operands[kQ].dim(1)),
        queries_(spec.node.operands[kQ].dim(2)),
        keys_(spec.node.operands[kK].dim(2)),
        keyDepth_(spec.node.operands[kK].dim(3)),
        valueDepth_(spec.node.operands[kV].dim(3)),
        // An odd number of cache lines, so that a column does not fall into one cache set.
        scoreStride_(roundUp(keys_, 32) + 16) {
    // An axis of size 1 may have any stride, but the tiles tell a matrix's form by it.
    if (keyDepth_ == 1) strides_[kQ][3] = 1;
    if (valueDepth_ == 1 && isBackward_) strides_[kDy][3] = 1;
    const Ints sizes = {tiles_.packedSize(keyDepth_, keys_),
                        isBackward_ ? tiles_.packedSize(valueDepth_, keys_) : tiles_.packedSize(keys_, valueDepth_),
                        tiles_.packedSize(keys_, keyDepth_),
                        tiles_.packedSize(kBlockRows, std::max(keyDepth_, valueDepth_)),
                        kBlockRows * scoreStride_,
                        kBlockRows * scoreStride_,
                        scoreStride_};
    for (size_t part = 0; part < kParts; ++part) offsets_[part + 1] = offsets_[part] + roundUp(sizes[part], 16);
  }

  int64_t scratchBytes() const override { return threads_ * offsets_.back() * int64_t{sizeof(float)}; }

  void run(const KernelArguments& arguments) override {
    const Partition partition(batch_ * heads_, queries_ * keys_, threads_);
    parallelTasks(partition.tasks(), [&](int64_t task, int thread) {
      float* scratch = reinterpret_cast<float*>(arguments.scratch) + thread * offsets_.back();
      for (int64_t item = partition.begin(task); item < partition.end(task); ++item) {
        Head head{*this, scratch};
        for (size_t slot = 0; slot < strides_.size(); ++slot) {
          head.starts[slot] =
              arguments.floats(slot) + item / heads_ * strides_[slot][0] + item % heads_ * strides_[slot][1];
        }
        isBackward_ ? backward(head) : forward(head);
      }
    });
  }

 private:
  /// The parts of a thread's scratch memory.
  enum Part : size_t { kKeysAcross, kValues, kKeysDown, kBlock, kScores, kDScores, kBiasRow, kParts };

  struct Head {
    const AttentionKernel& kernel;
    float* scratch;
    std::array<float*, kSlots> starts{};

    float* row(Slot slot, int64_t row) const { return starts[slot] + row * kernel.strides_[slot][2]; }
    Matrix matrix(Slot slot) const { return {row(slot, 0), kernel.strides_[slot][2], kernel.strides_[slot][3]}; }
    float* part(Part part) const { return scratch + kernel.offsets_[part]; }
  };

  /// c = a b, or c += a b.
  void multiply(float* c, int64_t cStride, Matrix a, const float* packedB, int64_t rows, int64_t columns, int64_t depth,
                bool accumulate = false) const {
    for (int64_t first = 0; first < rows; first += tiles_.stripRows) {
      float* strip = c + first * cStride;
      tiles_.multiply({a.from(first, 0), packedB, std::min(tiles_.stripRows, rows - first), columns, depth, strip,
                       cStride, accumulate ? strip : nullptr});
    }
  }

  const float* biasRow(const Head& head, int64_t query) const {
    const float* row = head.row(kBias, query);
    const int64_t step = strides_[kBias][3];
    if (step == 1) return row;
    float* copy = head.part(kBiasRow);
    if (query > 0 && strides_[kBias][2] == 0) return copy;
    for (int64_t key = 0; key < keys_; ++key) copy[key] = row[key * step];
    return copy;
  }

  /// A head's rows are short and far apart, which the processor cannot foresee. So while it works on one of them, we
  /// fetch the same row of the next head.
  void prefetchNextHead(const Head& head, int64_t row, std::initializer_list<Slot> slots) const {
    constexpr int64_t kLineFloats = 16;
    for (const Slot slot : slots) {
      const float* next = head.row(slot, row) + strides_[slot][1];
      for (int64_t at = 0; at < keyDepth_; at += kLineFloats) __builtin_prefetch(next + at, 0, 2);
    }
  }

  void forward(const Head& head) const {
    tiles_.packPanels(head.part(kKeysAcross), head.matrix(kK).transposed(), keyDepth_, keys_);
    tiles_.packPanels(head.part(kValues), head.matrix(kV), keys_, valueDepth_);
    float* scores = head.part(kScores);
    for (int64_t first = 0; first < queries_; first += tiles_.stripRows) {
      const int64_t rows = std::min(tiles_.stripRows, queries_ - first);
      multiply(scores, scoreStride_, head.matrix(kQ).from(first, 0), head.part(kKeysAcross), rows, keys_, keyDepth_);
      for (int64_t i = 0; i < rows; ++i) {
        prefetchNextHead(head, first + i, {kQ, kK, kV, kY});
        float* row = scores + i * scoreStride_;
        const SoftmaxStatistics statistics = rows_.softmax(row, row, scale_, biasRow(head, first + i), keys_);
        if (isGuarded_ && statistics.largest == kMasked) std::fill_n(row, keys_, 0.0F);
        *head.row(kRowMax, first + i) = statistics.largest;
        *head.row(kRowSum, first + i) = statistics.total;
      }
      multiply(head.row(kY, first), strides_[kY][2], {scores, scoreStride_, 1}, head.part(kValues), rows, valueDepth_,
               keys_);
    }
  }

  /// Recomputes the weights of some query rows, and finds their scores' gradient and their dq.
  void backwardStrip(const Head& head, int64_t first, int64_t rows, float* weights, float* dScores) const {
    multiply(weights, scoreStride_, head.matrix(kQ).from(first, 0), head.part(kKeysAcross), rows, keys_, keyDepth_);
    multiply(dScores, scoreStride_, head.matrix(kDy).from(first, 0), head.part(kValues), rows, keys_, valueDepth_);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t query = first + i;
      prefetchNextHead(head, query, {kQ, kK, kV, kY, kDy, kDq, kDk, kDv});
      SoftmaxStatistics statistics{*head.row(kRowMax, query), *head.row(kRowSum, query)};
      // With these, a row of -inf scores has weights of 0.
      if (isGuarded_ && statistics.largest == kMasked) statistics = {0, 1};
      rows_.attentionGrad(weights + i * scoreStride_, dScores + i * scoreStride_, scale_, biasRow(head, query),
                          statistics, rows_.dot(head.row(kY, query), head.row(kDy, query), valueDepth_), keys_);
    }
    multiply(head.row(kDq, first), strides_[kDq][2], {dScores, scoreStride_, 1}, head.part(kKeysDown), rows, keyDepth_,
             keys_);
  }

  void backward(const Head& head) const {
    tiles_.packPanels(head.part(kKeysAcross), head.matrix(kK).transposed(), keyDepth_, keys_);
    tiles_.packPanels(head.part(kValues), head.matrix(kV).transposed(), valueDepth_, keys_);
    tiles_.packPanels(head.part(kKeysDown), head.matrix(kK), keys_, keyDepth_);
    for (int64_t block = 0; block < queries_; block += kBlockRows) {
      const int64_t rows = std::min(kBlockRows, queries_ - block);
      for (int64_t i = 0; i < rows; i += tiles_.stripRows) {
        backwardStrip(head, block + i, std::min(tiles_.stripRows, rows - i), head.part(kScores) + i * scoreStride_,
                      head.part(kDScores) + i * scoreStride_);
      }
      const auto addTransposedProduct = [&](Slot result, Part left, Slot right, int64_t columns) {
        tiles_.packPanels(head.part(kBlock), head.matrix(right).from(block, 0), rows, columns);
        multiply(head.row(result, 0), strides_[result][2], {head.part(left), 1, scoreStride_}, head.part(kBlock), keys_,
                 columns, rows, block > 0);
      };
      addTransposedProduct(kDv, kScores, kDy, valueDepth_);
      addTransposedProduct(kDk, kDScores, kQ, keyDepth_);
    }
  }

  const TileRoutines& tiles_ = tileRoutines();
  const RowRoutines& rows_ = rowRoutines();
  std::vector<Ints> strides_;
  bool isBackward_;
  bool isGuarded_;
  float scale_;
  int threads_;
  int64_t batch_;
  int64_t heads_;
  int64_t queries_;
  int64_t keys_;
  int64_t keyDepth_;
  int64_t valueDepth_;
  int64_t scoreStride_;
  std::array<int64_t, kParts + 1> offsets_{};
};

bool accepts(const Node& node) {
  return (node.op == Op::Attention || node.op == Op::AttentionGrad) && isAllFloat32(node);
}

Form form(const Node& /*node*/, size_t slot) {
  return slot == kQ || slot == kY || slot >= kDy ? Form::ContiguousRows : Form::Any;
}

}  // namespace

const KernelFamily kAttentionKernels = {accepts, makeKernel<AttentionKernel>, form};

}  // namespace onnxfit::cpu
