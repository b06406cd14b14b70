// Attention on tensors that have a row for every position.
#include "ir/attention.h"

#include <algorithm>

#include "backends/cpu/attention_tiles.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/staging.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {
namespace {

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const KernelSpec& spec, Staging staging, int threads)
      : staging_(std::move(staging)),
        tiles_(AttentionTiles::make(spec, threads)),
        heads_(spec.node.operands[kQ].dim(1)),
        partition_(spec.node.operands[kQ].dim(0) * heads_, tiles_->terms().queries() * tiles_->terms().keys(),
                   threads) {
    for (const size_t slot : slotsByRole(spec.node)) {
      const Ints& strides = spec.strides[slot];
      const Value value =
          slot < spec.resultSlot() ? spec.node.operands[slot] : spec.node.result(slot - spec.resultSlot());
      // An axis of size 1 may have any stride, but the tile routines tell a matrix's orientation by its strides.
      tensors_.push_back(
          {slot, heads_ / value.dim(1), {strides[0], strides[1], strides[2], value.dim(3) == 1 ? 1 : strides[3]}});
    }
  }

  int64_t scratchBytes() const override { return staging_.scratchBytes() + tiles_->scratchBytes(); }

  void run(const KernelArguments& arguments) override {
    tiles_->terms().survey(staging_.shared(arguments));
    parallelTasks(partition_.tasks(), [&](int64_t task, int thread) {
      for (int64_t item = partition_.begin(task); item < partition_.end(task); ++item) {
        staging_.withPart(arguments, item, thread, [&](const KernelArguments& staged) {
          tiles_->compute(headOf(item, staged), staged, thread);
        });
      }
    });
  }

 private:
  struct Strided {
    size_t slot;
    int64_t group;  ///< The number of query heads that share each head of this tensor.
    std::array<int64_t, 4> strides;
  };

  Head headOf(int64_t item, const KernelArguments& arguments) const {
    Head head{item / heads_, item % heads_, tiles_->terms().queries(), nullptr, {0, tiles_->terms().keys()}};
    for (size_t role = 0; role < tensors_.size(); ++role) {
      const auto& [slot, group, strides] = tensors_[role];
      float* start = arguments.floats(slot) + head.example * strides[0] + head.index / group * strides[1];
      head.tensors[role] = {start, strides[2], strides[3], strides[1]};
    }
    return head;
  }

  Staging staging_;
  std::unique_ptr<AttentionTiles> tiles_;
  int64_t heads_;
  Partition partition_;
  std::vector<Strided> tensors_;  // By role.
};

bool accepts(const Node& whole) {
  const Node& node = withoutCasts(whole);
  if (node.op != Op::Attention && node.op != Op::AttentionGrad) return false;
  const auto terms = std::span(whole.operands).subspan(firstAttentionTerm(node.op));
  return node.operands[kQ].dtype() == DType::F32 &&
         (&node == &whole || std::ranges::count(terms, DType::BF16, &Value::dtype) == 0);
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  const Staging heads(spec, /*partRank=*/2, threads);
  return std::make_unique<AttentionKernel>(heads.spec(), heads, threads);
}

Form form(const Node& node, size_t slot) {
  const size_t firstTerm = firstAttentionTerm(node.op);
  // The only term that is no matrix is the key of a Random.
  if (slot >= firstTerm && slot < node.operands.size())
    return node.operands[slot].rank() == 1 ? Form::RowMajor : Form::Any;
  const size_t role = slot < firstTerm ? slot : firstTerm + slot - node.operands.size();
  return role == kQ || role == kY || role >= kDy ? Form::ContiguousRows : Form::Any;
}

}  // namespace

const KernelFamily kAttentionKernels = {accepts, make, stagedForm<form>};

}  // namespace onnxfit::cpu
