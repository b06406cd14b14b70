#include <cublasLt.h>

#include "backends/cuda/module/libraries.h"
#include "base/error.h"

namespace onnxfit::cuda {
namespace {

/// The workspace size that NVIDIA recommends from Hopper on.
constexpr uint64_t kMostScratchBytes = 32 << 20;

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) reject("the GPU has too little memory left for cuBLASLt.");
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed: {}", cublasLtGetStatusString(status));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Handle, class Create, class... Arguments>
Owned<Handle> create(Create make, cublasStatus_t (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  check(make(&handle, arguments...));
  return {handle, destroy};
}

/// The value must have the type that cublasLt.h gives for the attribute.
template <class Setter, class Owner, class Attribute, class Value>
void set(Setter setter, const Owner& owner, Attribute attribute, Value value) {
  check(setter(owner.get(), attribute, &value, sizeof value));
}

cudaDataType_t typeOf(DType dtype) {
  switch (dtype) {
    case DType::F16: return CUDA_R_16F;
    case DType::BF16: return CUDA_R_16BF;
    case DType::F64: return CUDA_R_64F;
    default: return CUDA_R_32F;
  }
}

/// The rows and columns are those after the transposition.
Owned<cublasLtMatrixLayout_t> layoutOf(const Product::Matrix& matrix, DType dtype, int64_t batch, int64_t rows,
                                       int64_t columns) {
  if (matrix.isTransposed) std::swap(rows, columns);
  auto layout = create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, typeOf(dtype), rows, columns,
                       matrix.leadingStride);
  if (batch == 1) return layout;
  set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
  set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batchStride);
  return layout;
}

class MatMul final : public LibraryCall {
 public:
  MatMul(Device& device, cublasLtHandle_t handle, const Product& product)
      : device_(device),
        handle_(handle),
        isDouble_(product.factors == DType::F64),
        accumulates_(product.accumulates),
        operation_(create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy,
                          isDouble_ ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, isDouble_ ? CUDA_R_64F : CUDA_R_32F)),
        a_(layoutOf(product.a, product.factors, product.batch, product.m, product.k)),
        b_(layoutOf(product.b, product.factors, product.batch, product.k, product.n)),
        c_(layoutOf(product.c, product.result, product.batch, product.m, product.n)) {
    const auto transposition = [](const Product::Matrix& x) -> int32_t {
      return x.isTransposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    };
    set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSA, transposition(product.a));
    set(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSB, transposition(product.b));
  }

  /// Chooses by the library's heuristics and not by timing, so that every run of a plan chooses alike.
  bool chooseAlgorithm(const Product& product) {
    const auto wishes = create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      set(cublasLtMatmulPreferenceSetAttribute, wishes, attribute, value);
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostScratchBytes);
    // The other schemes add partial sums up in the result's type.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, static_cast<uint32_t>(product.a.alignment));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, static_cast<uint32_t>(product.b.alignment));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, static_cast<uint32_t>(product.c.alignment));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, static_cast<uint32_t>(product.c.alignment));
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), a_.get(), b_.get(),
                                                                 c_.get(), c_.get(), wishes.get(), 1, &choice_, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    check(status);
    return found > 0;
  }

  int64_t scratchBytes() const override { return static_cast<int64_t>(choice_.workspaceSize); }

  void run(std::span<std::byte* const> tensors, std::byte* scratch) override {
    isDouble_ ? multiply<double>(tensors, scratch) : multiply<float>(tensors, scratch);
  }

 private:
  template <class Number>
  void multiply(std::span<std::byte* const> tensors, std::byte* scratch) {
    const Number one = 1;
    const Number beta = accumulates_ ? 1 : 0;
    auto* stream = static_cast<cudaStream_t>(device_.enter(Stream::Compute));
    check(cublasLtMatmul(handle_, operation_.get(), &one, tensors[0], a_.get(), tensors[1], b_.get(), &beta, tensors[2],
                         c_.get(), tensors[2], c_.get(), &choice_.algo, scratch, choice_.workspaceSize, stream));
  }

  Device& device_;
  cublasLtHandle_t handle_;
  bool isDouble_;
  bool accumulates_;
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> a_, b_, c_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace

Planner<Product> openCublas(Device& device) {
  const std::shared_ptr<cublasLtContext> handle = create(cublasLtCreate, cublasLtDestroy);
  return [&device, handle](const Product& product) -> std::unique_ptr<LibraryCall> {
    auto call = std::make_unique<MatMul>(device, handle.get(), product);
    return call->chooseAlgorithm(product) ? std::move(call) : nullptr;
  };
}

}  // namespace onnxfit::cuda
