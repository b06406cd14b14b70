// Products of bfloat16 matrices with float32 sums, through oneDNN 2.x or 3.x, with an optional elementwise epilogue.
//
// oneDNN 2.6 keeps its fast kernels for factors without gaps, in either order, and a row-major result without gaps. So
// it gets nothing else. It multiplies a panel of whole rows at a time, and the epilogue takes each from the cache.
#include "backends/cpu/bf16_matmul.h"

#include <algorithm>
#include <array>
#include <oneapi/dnnl/dnnl.hpp>

#include "backends/cpu/kernels.h"
#include "backends/cpu/tiled_loop.h"
#include "base/error.h"

namespace onnxfit::cpu {
namespace {

using Descriptor = dnnl::memory::desc;

constexpr int64_t kFactorBytes = 2;
constexpr int64_t kSumBytes = sizeof(float);

const dnnl::engine& engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  return cpu;
}

dnnl::primitive_attr withOurScratch() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

/// A factor as oneDNN gets it: where it lies, or as a copy without gaps.
class Factor {
 public:
  Factor(const Shape& shape, const Ints& strides, int threads) {
    const Ints gapless = strides[0] == 1 && strides[1] != 1 ? Ints{1, shape[0]} : Ints{shape[1], 1};
    descriptor_ = Descriptor(shape, dnnl::memory::data_type::bf16, gapless);
    if (strides == gapless) return;
    copy_.emplace(TileProgram(DType::BF16), shape, std::vector{strides, gapless}, threads);
    copyBytes_ = roundUp(elementCount(shape) * kFactorBytes, kAlignment);
  }

  const Descriptor& descriptor() const { return descriptor_; }
  int64_t scratchBytes() const { return copy_ ? copyBytes_ + roundUp(copy_->scratchBytes(), kAlignment) : 0; }

  std::byte* supply(std::byte* data, std::byte* scratch) const {
    if (!copy_) return data;
    copy_->run(std::array{data, scratch}.data(), scratch + copyBytes_);
    return scratch;
  }

 private:
  Descriptor descriptor_;
  std::optional<TiledLoop> copy_;
  int64_t copyBytes_ = 0;
};

dnnl::matmul::primitive_desc describeProduct(const Descriptor& a, const Descriptor& b, const Shape& result) {
  const Descriptor sums(result, dnnl::memory::data_type::f32, dnnl::memory::format_tag::ab);
#if DNNL_VERSION_MAJOR >= 3
  return {engine(), a, b, sums, withOurScratch()};
#else
  return {dnnl::matmul::desc(a, b, sums), withOurScratch(), engine()};
#endif
}

/// One call of oneDNN, on tensors that are given anew each time.
class Product {
 public:
  Product(const Factor& a, const Factor& b, const Shape& result) {
    const dnnl::matmul::primitive_desc description = describeProduct(a.descriptor(), b.descriptor(), result);
    primitive_ = dnnl::matmul(description);
    scratchBytes_ = static_cast<int64_t>(description.scratchpad_desc().get_size());
    const std::array descriptors = {description.src_desc(), description.weights_desc(), description.dst_desc(),
                                    description.scratchpad_desc()};
    const std::array roles = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_SCRATCHPAD};
    for (size_t i = 0; i < kPlaces; ++i) {
      memories_[i] = dnnl::memory(descriptors[i], engine(), DNNL_MEMORY_NONE);
      arguments_[i] = {roles[i], memories_[i].get()};
    }
  }

  int64_t scratchBytes() const { return scratchBytes_; }

  void run(std::byte* a, std::byte* b, std::byte* sums, std::byte* scratch) {
    const std::array places = {a, b, sums, scratch};
    for (size_t i = 0; i < kPlaces; ++i) memories_[i].set_data_handle(places[i]);
    if (dnnl_primitive_execute(primitive_.get(), stream_.get(), kPlaces, arguments_.data()) != dnnl_success) {
      fail("oneDNN could not run a bfloat16 product");
    }
    stream_.wait();
  }

 private:
  static constexpr size_t kPlaces = 4;

  dnnl::stream stream_{engine()};
  dnnl::primitive primitive_;
  std::array<dnnl::memory, kPlaces> memories_;
  std::array<dnnl_exec_arg_t, kPlaces> arguments_{};
  int64_t scratchBytes_ = 0;
};

/// The work on some rows of the result.
struct Panel {
  Panel(const KernelSpec& spec, int64_t rows, const Factor& b, int threads)
      : shape{rows, spec.node.operands[1].dim(1)},
        a({rows, spec.node.operands[0].dim(1)}, spec.strides[0], threads),
        product(a, b, shape) {
    if (spec.node.op != Op::Fused) return;
    std::vector<Ints> strides = spec.strides;
    strides[0] = {shape[1], 1};
    strides[1] = {0, 0};
    epilogue.emplace(TileProgram(spec), shape, strides, threads);
    sumBytes = roundUp(elementCount(shape) * kSumBytes, kAlignment);
  }

  int64_t scratchBytes() const {
    return sumBytes + std::max(a.scratchBytes() + product.scratchBytes(), epilogue ? epilogue->scratchBytes() : 0);
  }

  Shape shape;
  Factor a;
  Product product;
  std::optional<TiledLoop> epilogue;
  int64_t sumBytes = 0;  ///< Without an epilogue, the sums go straight into the result.
};

/// The choice ignores the epilogue, so that a recomputed product has the same bits as the original.
int64_t choosePanelRows(const KernelSpec& spec, int threads) {
  // oneDNN packs b once for at most this many rows.
  constexpr int64_t kFewestRows = 256;
  constexpr int64_t kBytesPerThread = 1 << 20;
  // A subset of a transposed a's rows has gaps and needs a copy, so taking all rows is worth more memory.
  constexpr int64_t kBytesIfTransposed = 16 << 20;
  const int64_t rows = spec.node.operands[0].dim(0);
  const int64_t bytes = std::max(threads * kBytesPerThread, spec.strides[0][1] == 1 ? 0 : kBytesIfTransposed);
  const int64_t most = std::max(bytes / (spec.node.operands[1].dim(1) * kSumBytes), kFewestRows);
  return std::min(roundUp(ceilDiv(rows, ceilDiv(rows, most)), 64), rows);
}

class BFloat16MatMulKernel final : public Kernel {
 public:
  BFloat16MatMulKernel(const KernelSpec& spec, int threads) try
      : rows_(spec.node.operands[0].dim(0)),
        panelRows_(choosePanelRows(spec, threads)),
        b_(spec.node.operands[1].shape(), spec.strides[1], threads),
        streams_(spec.strides.size()) {
    panels_.emplace_back(spec, panelRows_, b_, threads);
    if (rows_ % panelRows_ != 0) panels_.emplace_back(spec, rows_ % panelRows_, b_, threads);
    for (const Values& values : {spec.node.operands, spec.node.results()}) {
      for (Value value : values) rowBytes_.push_back(spec.strides[rowBytes_.size()][0] * byteSize(value.dtype()));
    }
  } catch (const dnnl::error& error) {
    fail("{}: oneDNN has no bfloat16 kernel for it: {}", spec.node.origin, error.what());
  }

  int64_t scratchBytes() const override {
    return b_.scratchBytes() + std::max(panels_.front().scratchBytes(), panels_.back().scratchBytes());
  }

  void run(const KernelArguments& arguments) override {
    std::byte* b = b_.supply(arguments.tensors[1], arguments.scratch);
    for (int64_t row = 0; row < rows_; row += panelRows_) {
      Panel& panel = row + panelRows_ <= rows_ ? panels_.front() : panels_.back();
      for (size_t slot = 0; slot < streams_.size(); ++slot) {
        streams_[slot] = slot == 1 ? b : arguments.tensors[slot] + row * rowBytes_[slot];
      }
      std::byte* sums = arguments.scratch + b_.scratchBytes();
      std::byte* rest = sums + panel.sumBytes;
      panel.product.run(panel.a.supply(streams_[0], rest), b, panel.epilogue ? sums : streams_[2],
                        rest + panel.a.scratchBytes());
      streams_[0] = sums;
      if (panel.epilogue) panel.epilogue->run(streams_.data(), rest);
    }
  }

 private:
  int64_t rows_;
  int64_t panelRows_;
  Factor b_;
  std::vector<Panel> panels_;  // A whole one, and perhaps a shorter last one.
  Ints rowBytes_;              // By slot, as is `streams_`.
  std::vector<std::byte*> streams_;
};

bool accepts(const Node& node) {
  return (node.op == Op::MatMul || leadingMatMul(node) != nullptr) && node.operands[0].dtype() == DType::BF16 &&
         node.operands[0].rank() == 2;
}

Form form(const Node& node, size_t slot) {
  if (slot < node.operands.size()) return Form::Any;
  return node.op == Op::MatMul ? Form::RowMajor : Form::ContiguousRows;
}

bool canOverwrite(const Node& /*node*/, size_t operand, size_t /*result*/) { return operand >= 2; }

/// True on any processor but x86, since oneDNN emulates bfloat16 only there.
bool hasBFloat16Instructions() {
#if defined(__x86_64__)
  constexpr auto kNeeded = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kNeeded) == kNeeded;
#else
  return true;
#endif
}

}  // namespace

const KernelFamily kBFloat16MatMulKernels = {accepts, makeKernel<BFloat16MatMulKernel>, form, canOverwrite};

BFloat16Support findBFloat16Support() try {
  const Shape shape = {256, 256};
  const Descriptor factor(shape, dnnl::memory::data_type::bf16, dnnl::memory::format_tag::ab);
  const dnnl::matmul::primitive_desc description = describeProduct(factor, factor, shape);
  const bool isPlainLoop = std::string_view(description.impl_info_str()).starts_with("ref");
  return hasBFloat16Instructions() && !isPlainLoop ? BFloat16Support::Native : BFloat16Support::Emulated;
} catch (const dnnl::error&) {
  return BFloat16Support::None;
}

}  // namespace onnxfit::cpu
