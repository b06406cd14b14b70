#include "backends/reference/backend.h"

#include <sys/mman.h>

#include <cstring>

#include "base/error.h"
#include "base/system.h"
#include "reference/oracle.h"

namespace onnxfit {
namespace {

class OracleKernel final : public Kernel {
 public:
  explicit OracleKernel(const KernelSpec& spec) : node_(spec.node), strides_(spec.strides) {}

  void run(const KernelArguments& arguments) override {
    const auto memory = [&](size_t slot, const TensorType& type) {
      return Tensor(type, arguments.tensors[slot], nullptr);
    };
    reference::Tensors operands;
    size_t slot = 0;
    for (Value operand : node_.operands) {
      operands.push_back(memory(slot, operand.type()).strided(operand.shape(), strides_[slot]));
      ++slot;
    }
    for (const Tensor& result : reference::evaluate(node_, operands)) {
      memory(slot, result.type()).setStrided(result, strides_[slot]);
      ++slot;
    }
  }

 private:
  const Node& node_;
  std::vector<Ints> strides_;
};

class ReferenceBackend final : public HostBackend {
 public:
  bool wantsOptimisation() const override { return false; }
  bool roundsFactors() const override { return true; }
  int64_t loopParts() const override { return 1; }
  bool hasKernel(const Node& /*node*/) const override { return true; }
  bool canFuse(const Node& /*node*/) const override { return false; }
  bool canOverwrite(const Node& /*node*/, size_t /*operand*/, size_t /*result*/) const override { return true; }

  LayoutRules layoutRules() const override {
    const auto any = [](const Node& /*node*/, size_t /*position*/) { return Form::Any; };
    return {any, any};
  }

  std::unique_ptr<Kernel> compile(const KernelSpec& spec) override { return makeOracleKernel(spec); }
};

}  // namespace

DeviceMemory HostBackend::allocate(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const bool huge = bytes >= kHugePage;
  const auto size = static_cast<size_t>(bytes + (huge ? 2 * kHugePage : kAlignment));
  void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    reject("{:.1f} GB more memory is needed than there is. Try a smaller --batch-size, or --accumulate.",
           static_cast<double>(bytes) / 1e9);
  }
  // Large strides miss the TLB on small pages. The kernel is free to ignore the advice.
  if (huge) preferHugePages({static_cast<std::byte*>(mapping), size});
  const size_t skipped = huge ? -reinterpret_cast<uintptr_t>(mapping) % kHugePage : 0;
  return {static_cast<std::byte*>(mapping) + skipped, [=](std::byte* /*aligned*/) { munmap(mapping, size); }};
}

void HostBackend::copy(std::byte* to, const std::byte* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

std::unique_ptr<Kernel> makeOracleKernel(const KernelSpec& spec) { return std::make_unique<OracleKernel>(spec); }

std::unique_ptr<Backend> makeReferenceBackend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace onnxfit
