// Attention on packed rows. A head's rows are copied side by side, where they stay in the cache for all its tiles.
#include <algorithm>

#include "backends/cpu/attention_tiles.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/threads.h"
#include "ir/attention.h"

namespace onnxfit::cpu {
namespace {

class PackedAttentionKernel final : public Kernel {
 public:
  PackedAttentionKernel(const KernelSpec& spec, int threads)
      : tiles_(AttentionTiles::make(spec, threads)),
        firstResult_(countAttentionTensors(spec.node.op)),
        examples_(spec.node.operands[firstResult_].dim(0)),
        heads_(spec.node.operands[kQ].dim(1)),
        queries_(tiles_->terms().queries()),
        keys_(tiles_->terms().keys()),
        threads_(threads),
        bytesPerThread_(roundUp(queries_ * int64_t{sizeof(int64_t)}, kAlignment)) {
    for (const size_t slot : slotsByRole(spec.node)) {
      const Value value =
          slot < spec.resultSlot() ? spec.node.operands[slot] : spec.node.result(slot - spec.resultSlot());
      const int64_t rows = hasRowForEachKey(tensors_.size()) ? keys_ : queries_;
      tensors_.push_back({slot, heads_ / value.dim(1), value.shape(), spec.strides[slot], bytesPerThread_});
      bytesPerThread_ += roundUp(rows * value.dim(3) * int64_t{sizeof(float)}, kAlignment);
    }
    // The examples that share a key add to its gradient in turn.
    const bool takesTurns = isAttentionGrad(spec.node.op) && spec.node.attributes.has("shared");
    partition_ = takesTurns ? Partition(heads_, examples_ * queries_ * keys_, threads)
                            : Partition(examples_ * heads_, queries_ * keys_, threads);
    examplesPerItem_ = takesTurns ? examples_ : 1;
  }

  int64_t scratchBytes() const override { return tiles_->scratchBytes() + threads_ * bytesPerThread_; }

  void run(const KernelArguments& arguments) override {
    tiles_->terms().survey(arguments, arguments.get<int64_t>(firstResult_));
    for (size_t role = firstResult_; role < tensors_.size(); ++role) {
      const int64_t size = elementCount(tensors_[role].shape);
      std::fill_n(arguments.floats(tensors_[role].slot), size, role < kDy ? 1.0F : 0.0F);
    }
    parallelTasks(partition_.tasks(), [&](int64_t task, int thread) {
      for (int64_t item = partition_.begin(task); item < partition_.end(task); ++item) {
        for (int64_t i = 0; i < examplesPerItem_; ++i) attend(arguments, thread, item / heads_ + i, item % heads_);
      }
    });
  }

 private:
  struct Packed {
    size_t slot;
    int64_t group;  ///< The number of query heads that share each head of this tensor.
    Shape shape;
    Ints strides;
    int64_t scratchOffset;
  };

  /// Calls `visit(the head's copy of a row, the tensor's row or null, width)` for each row of a role.
  template <class Visit>
  void forEachRow(const KernelArguments& arguments, const Head& head, size_t role, const Visit& visit) const {
    const Packed& tensor = tensors_[role];
    const bool ofKeys = hasRowForEachKey(role);
    const int64_t* places =
        arguments.get<int64_t>(firstResult_ + (ofKeys ? 1 : 0)) + head.example * (ofKeys ? keys_ : queries_);
    float* start = arguments.floats(tensor.slot) + head.index / tensor.group * tensor.strides[1];
    const int64_t width = tensor.shape[3];
    for (int64_t i = 0; i < (ofKeys ? head.keys.size() : head.queries); ++i) {
      const int64_t place = places[ofKeys ? head.keys.begin + i : head.queryPositions[i]];
      visit(head.tensors[role].start + i * width, place < 0 ? nullptr : start + place * tensor.strides[2], width);
    }
  }

  /// The queries that are there and see a key, and the range of the keys that are there and are seen.
  Head findRows(const KernelArguments& arguments, int64_t example, int64_t index, int64_t* positions) const {
    const int64_t* queryPlaces = arguments.get<int64_t>(firstResult_) + example * queries_;
    const int64_t* keyPlaces = arguments.get<int64_t>(firstResult_ + 1) + example * keys_;
    KeyRange present = {0, keys_};
    while (present.size() > 0 && keyPlaces[present.end - 1] < 0) --present.end;
    while (present.size() > 0 && keyPlaces[present.begin] < 0) ++present.begin;
    const VisibleKeys* survey = tiles_->terms().visibleKeys(arguments, example, index);
    Head head{example, index, 0, positions};
    for (int64_t position = 0; position < queries_; ++position) {
      if (queryPlaces[position] < 0) continue;
      const VisibleKeys& visible = survey[position * tiles_->terms().queryStride()];
      const KeyRange seen = KeyRange{visible.begin, visible.end}.within(present);
      if (seen.size() == 0) continue;
      head.keys = head.queries == 0 ? seen : head.keys.hull(seen);
      positions[head.queries++] = position;
    }
    return head;
  }

  void attend(const KernelArguments& arguments, int thread, int64_t example, int64_t index) const {
    std::byte* scratch = arguments.scratch + tiles_->scratchBytes() + thread * bytesPerThread_;
    Head head = findRows(arguments, example, index, reinterpret_cast<int64_t*>(scratch));
    for (size_t role = 0; role < tensors_.size(); ++role)
      head.tensors[role] = {reinterpret_cast<float*>(scratch + tensors_[role].scratchOffset), tensors_[role].shape[3],
                            1, 0};
    for (size_t role = 0; role < firstResult_; ++role) {
      forEachRow(arguments, head, role, [](float* copy, const float* row, int64_t width) {
        row != nullptr ? std::copy_n(row, width, copy) : std::fill_n(copy, width, 0.0F);
      });
    }
    tiles_->compute(head, arguments, thread);
    for (size_t role = firstResult_; role < tensors_.size(); ++role) {
      forEachRow(arguments, head, role, [&](const float* copy, float* row, int64_t width) {
        if (row != nullptr && hasRowForEachKey(role)) rows_.addTo(row, copy, width);
        if (row != nullptr && !hasRowForEachKey(role)) std::copy_n(copy, width, row);
      });
    }
  }

  const RowRoutines& rows_ = rowRoutines();
  std::unique_ptr<AttentionTiles> tiles_;
  size_t firstResult_;  // Its role, and also the slot of the queries' places.
  int64_t examples_;
  int64_t heads_;
  int64_t queries_;
  int64_t keys_;
  int threads_;
  int64_t bytesPerThread_;
  std::vector<Packed> tensors_;  // By role.
  Partition partition_;
  int64_t examplesPerItem_ = 1;
};

bool accepts(const Node& node) {
  return isPackedAttention(node.op) && node.operands[kQ].dtype() == DType::F32 && node.operands[kQ].dim(0) == 1;
}

Form form(const Node& node, size_t slot) {
  const size_t tensors = countAttentionTensors(node.op);
  if (slot < tensors || slot >= node.operands.size()) return Form::ContiguousRows;
  // The places, and the key of a Random.
  return node.operands[slot].rank() < 4 ? Form::RowMajor : Form::Any;
}

}  // namespace

const KernelFamily kPackedAttentionKernels = {accepts, makeKernel<PackedAttentionKernel>, form};

}  // namespace onnxfit::cpu
