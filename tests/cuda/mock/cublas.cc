#include <cublasLt.h>

#include <array>
#include <cstring>
#include <vector>

#include "mock.h"

using namespace mock;

namespace {

constexpr size_t kWorkspaceBytes = 1024;
constexpr cublasStatus_t kSuccess = CUBLAS_STATUS_SUCCESS;

/// Column-major, as by default.
struct Layout {
  cudaDataType type;
  int64_t rows, columns, leading;
  int32_t batch = 1;
  int64_t batchStride = 0;

  int64_t at(int64_t matrix, int64_t row, int64_t column, int32_t operation) const {
    return matrix * batchStride + (operation == CUBLAS_OP_T ? column + row * leading : row + column * leading);
  }
  std::array<int64_t, 2> shape(int32_t operation) const {
    return operation == CUBLAS_OP_T ? std::array{columns, rows} : std::array{rows, columns};
  }
};

struct Operation {
  cublasComputeType_t arithmetic;
  cudaDataType scale;
  int32_t onA = CUBLAS_OP_N;
  int32_t onB = CUBLAS_OP_N;
};

struct Preference {
  uint64_t workspaceBytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
};

template <class Ours, class Theirs>
Ours& as(Theirs handle) {
  return *reinterpret_cast<Ours*>(handle);
}

template <class Theirs, class Ours>
cublasStatus_t hand(Theirs* handle, Ours object) {
  return *handle = reinterpret_cast<Theirs>(new Ours(object)), kSuccess;
}

template <class Field>
cublasStatus_t set(Field& field, const void* value, size_t bytes) {
  require(bytes == sizeof field, "an attribute has its documented size");
  return std::memcpy(&field, value, bytes), kSuccess;
}

void checkProblem(const Operation& operation, const Layout& a, const Layout& b, const Layout& c) {
  const auto [m, k] = a.shape(operation.onA);
  require(b.shape(operation.onB) == std::array{k, c.columns} && c.rows == m, "the matrices fit each other");
  for (const Layout& x : {a, b, c}) require(x.leading >= x.rows && x.batch == c.batch, "a layout is possible");
  const bool isDouble = a.type == CUDA_R_64F;
  require(a.type == b.type && (c.type == a.type || (widthOf(a.type) == 2 && c.type == CUDA_R_32F)) &&
              operation.arithmetic == (isDouble ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F) &&
              operation.scale == (isDouble ? CUDA_R_64F : CUDA_R_32F),
          "the types are a documented combination");
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "mock error"; }
/// The real cuDNN asks this.
size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return hand(handle, 0); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return delete &as<int>(handle), kSuccess; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return hand(layout, Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return delete &as<Layout>(layout), kSuccess;
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t bytes) {
  if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return set(as<Layout>(layout).batch, value, bytes);
  if (name == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) return set(as<Layout>(layout).batchStride, value, bytes);
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t arithmetic,
                                        cudaDataType_t scale) {
  return hand(operation, Operation{arithmetic, scale});
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return delete &as<Operation>(operation), kSuccess;
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  if (name == CUBLASLT_MATMUL_DESC_TRANSA) return set(as<Operation>(operation).onA, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_TRANSB) return set(as<Operation>(operation).onB, value, bytes);
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) { return hand(wishes, Preference{}); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
  return delete &as<Preference>(wishes), kSuccess;
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void* value,
                                                    size_t bytes) {
  auto& wishes = as<Preference>(handle);
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return set(wishes.workspaceBytes, value, bytes);
  if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return set(wishes.reductions, value, bytes);
  return set(wishes.alignments.at(name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES), value, bytes);
}

/// The algorithm relies on all that it was promised.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t /*d*/,
                                              cublasLtMatmulPreference_t wishes, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
  checkProblem(as<Operation>(operation), as<Layout>(a), as<Layout>(b), as<Layout>(c));
  if (setting("REFUSE", 0) != 0) return *found = 0, CUBLAS_STATUS_NOT_SUPPORTED;
  results[0] = {.workspaceSize = kWorkspaceBytes, .state = kSuccess};
  for (int i = 0; i < 4; ++i) results[0].algo.data[i] = as<Preference>(wishes).alignments[i];
  return *found = 1, kSuccess;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t aLayout, const void* b,
                              cublasLtMatrixLayout_t bLayout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t /*cLayout*/, void* d, cublasLtMatrixLayout_t dLayout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspaceBytes,
                              cudaStream_t stream) {
  const Operation operation = as<Operation>(description);
  const std::array layouts = {as<Layout>(aLayout), as<Layout>(bLayout), as<Layout>(dLayout)};
  checkProblem(operation, layouts[0], layouts[1], layouts[2]);
  const std::array<const void*, 4> addresses = {a, b, c, d};
  for (int i = 0; i < 4; ++i) {
    require(reinterpret_cast<uintptr_t>(addresses[i]) % algorithm->data[i] == 0, "a matrix is aligned as promised");
  }
  require(reinterpret_cast<uintptr_t>(workspace) % 256 == 0 && workspaceBytes >= kWorkspaceBytes &&
              isOnDevice(workspace, kWorkspaceBytes),
          "the workspace is aligned and large enough");
  const auto number = [&](const void* x) {
    return operation.scale == CUDA_R_64F ? *static_cast<const double*>(x) : *static_cast<const float*>(x);
  };
  const bool accumulates = number(beta) == 1;
  require(number(alpha) == 1 && (accumulates || number(beta) == 0) && c == d, "a product is a plain one, or adds");
  if (accumulates) log("accumulation");
  const bool isLarge = std::min({layouts[0].rows, layouts[0].columns, layouts[1].rows, layouts[1].columns}) >= 64;
  if (isLarge && layouts[0].type == CUDA_R_16BF && (layouts[0].leading | layouts[1].leading) % 8 != 0)
    log("unaligned lines");
  log(layouts[0].type == CUDA_R_16BF ? "matmul bf16" : "matmul");

  enqueue(stream, [=] {
    std::memset(workspace, 0xff, kWorkspaceBytes);
    const auto& [left, right, result] = layouts;
    const int64_t depth = left.shape(operation.onA)[1];
    for (int64_t matrix = 0; matrix < result.batch; ++matrix) {
      for (int64_t i = 0; i < result.rows; ++i) {
        for (int64_t j = 0; j < result.columns; ++j) {
          double sum = accumulates ? load(d, result.type, result.at(matrix, i, j, CUBLAS_OP_N)) : 0;
          for (int64_t k = 0; k < depth; ++k) {
            sum += load(a, left.type, left.at(matrix, i, k, operation.onA)) *
                   load(b, right.type, right.at(matrix, k, j, operation.onB));
          }
          store(d, result.type, result.at(matrix, i, j, CUBLAS_OP_N), sum);
        }
      }
    }
  });
  return kSuccess;
}
