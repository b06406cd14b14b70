// cuDNN's graph API, in which every object is a descriptor with typed attributes.
#include <cudnn_graph.h>

#include <algorithm>
#include <array>

#include "backends/cuda/module/libraries.h"
#include "base/error.h"

namespace onnxfit::cuda {
namespace {

using Kind = OperationGraph::Kind;
using Place = OperationGraph::Tensor::Place;

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) {
    reject("the GPU has too little memory left for cuDNN.");
  }
  if (status == CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED || status == CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH) {
    reject("--device cuda lacks a library: a part of cuDNN did not load ({}). Install all of one version of cuDNN 9.",
           cudnnGetErrorString(status));
  }
  std::array<char, 512> reason{};
  cudnnGetLastErrorString(reason.data(), reason.size());
  fail("cuDNN failed: {}. {}", cudnnGetErrorString(status), reason.data());
}

/// False if cuDNN says that it does not support the problem. Throws on any other failure.
bool isSupported(cudnnStatus_t status) {
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) return false;
  check(status);
  return true;
}

constexpr auto tagOf(cudnnHandle_t) { return CUDNN_TYPE_HANDLE; }
constexpr auto tagOf(bool) { return CUDNN_TYPE_BOOLEAN; }
constexpr auto tagOf(int64_t) { return CUDNN_TYPE_INT64; }
constexpr auto tagOf(float) { return CUDNN_TYPE_FLOAT; }
constexpr auto tagOf(double) { return CUDNN_TYPE_DOUBLE; }
constexpr auto tagOf(std::byte*) { return CUDNN_TYPE_VOID_PTR; }
constexpr auto tagOf(cudnnDataType_t) { return CUDNN_TYPE_DATA_TYPE; }
constexpr auto tagOf(cudnnConvolutionMode_t) { return CUDNN_TYPE_CONVOLUTION_MODE; }
constexpr auto tagOf(cudnnPointwiseMode_t) { return CUDNN_TYPE_POINTWISE_MODE; }
constexpr auto tagOf(cudnnReduceTensorOp_t) { return CUDNN_TYPE_REDUCTION_OPERATOR_TYPE; }
constexpr auto tagOf(cudnnBackendHeurMode_t) { return CUDNN_TYPE_HEUR_MODE; }

/// A shared handle, which keeps alive the descriptors that it was given.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t created = nullptr;
    check(cudnnBackendCreateDescriptor(type, &created));
    handle_.reset(created, cudnnBackendDestroyDescriptor);
  }

  cudnnBackendDescriptor_t get() const { return handle_.get(); }

  template <class T>
  Descriptor& set(Name name, const T& value) {
    check(cudnnBackendSetAttribute(get(), name, tagOf(value), 1, &value));
    return *this;
  }
  template <class T>
  Descriptor& set(Name name, const std::vector<T>& values) {
    check(cudnnBackendSetAttribute(get(), name, tagOf(T()), std::ssize(values), values.data()));
    return *this;
  }
  Descriptor& set(Name name, const Descriptor& part) { return set(name, std::vector{part}); }
  Descriptor& set(Name name, const std::vector<Descriptor>& parts) {
    const std::vector<cudnnBackendDescriptor_t> handles = handlesOf(parts);
    check(cudnnBackendSetAttribute(get(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(handles), handles.data()));
    parts_.insert(parts_.end(), parts.begin(), parts.end());
    return *this;
  }

  Descriptor& finalize() {
    check(cudnnBackendFinalize(get()));
    return *this;
  }
  bool tryToFinalize() { return isSupported(cudnnBackendFinalize(get())); }

  template <class T>
  std::vector<T> read(Name name, cudnnBackendAttributeType_t tag, int64_t most) const {
    std::vector<T> values(most);
    int64_t count = 0;
    check(cudnnBackendGetAttribute(get(), name, tag, most, &count, values.data()));
    values.resize(std::min(count, most));
    return values;
  }

  /// cuDNN fills descriptors that the caller has made.
  std::vector<Descriptor> readParts(Name name, cudnnBackendDescriptorType_t type, int64_t most) const {
    std::vector<Descriptor> parts;
    for (int64_t i = 0; i < most; ++i) parts.emplace_back(type);
    int64_t count = 0;
    const cudnnStatus_t status =
        cudnnBackendGetAttribute(get(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &count, handlesOf(parts).data());
    parts.erase(parts.begin() + (isSupported(status) ? std::min(count, most) : 0), parts.end());
    return parts;
  }

 private:
  static std::vector<cudnnBackendDescriptor_t> handlesOf(const std::vector<Descriptor>& parts) {
    std::vector<cudnnBackendDescriptor_t> handles;
    for (const Descriptor& part : parts) handles.push_back(part.get());
    return handles;
  }

  std::vector<Descriptor> parts_;
  std::shared_ptr<void> handle_;
};

cudnnDataType_t cudnnTypeOf(DType dtype) {
  switch (dtype) {
    case DType::F16: return CUDNN_DATA_HALF;
    case DType::BF16: return CUDNN_DATA_BFLOAT16;
    case DType::F64: return CUDNN_DATA_DOUBLE;
    case DType::I32: return CUDNN_DATA_INT32;
    case DType::Bool: return CUDNN_DATA_BOOLEAN;
    default: return CUDNN_DATA_FLOAT;
  }
}

int64_t idOf(size_t tensor) { return static_cast<int64_t>(tensor) + 1; }

Descriptor describeTensor(const OperationGraph::Tensor& tensor, int64_t id) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, cudnnTypeOf(tensor.dtype))
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, tensor.shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, tensor.strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, int64_t{16})
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, tensor.place == Place::Virtual)
      .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, tensor.place == Place::Number)
      .finalize();
}

struct ConvolutionNames {
  cudnnBackendDescriptorType_t type;
  Descriptor::Name first, second, result, window, alpha, beta;
};

/// In the order of the kinds.
constexpr std::array<ConvolutionNames, 3> kConvolutions = {{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
}};

/// An operation, with its tensors' descriptors.
struct Wiring {
  const OperationGraph::Operation& operation;
  const Descriptor& first;
  const Descriptor& second;  ///< Or the only one.
  const Descriptor& last;
  const Descriptor& result;
};

template <class Number>
Descriptor describeConvolution(const Wiring& wiring, cudnnDataType_t arithmetic) {
  const OperationGraph::Operation& operation = wiring.operation;
  const Descriptor window = Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
                                .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, arithmetic)
                                .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
                                .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, int64_t{std::ssize(operation.strides)})
                                .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, operation.padding)
                                .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, operation.padding)
                                .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, operation.dilations)
                                .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, operation.strides)
                                .finalize();
  const ConvolutionNames& names = kConvolutions.at(static_cast<size_t>(operation.kind));
  return Descriptor(names.type)
      .set(names.first, wiring.first)
      .set(names.second, wiring.last)
      .set(names.result, wiring.result)
      .set(names.window, window)
      .set(names.alpha, Number{1})
      .set(names.beta, Number{0});
}

Descriptor describeMatMul(const Wiring& wiring) {
  return Descriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, wiring.first)
      .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, wiring.last)
      .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, wiring.result)
      .set(CUDNN_ATTR_OPERATION_MATMUL_DESC,
           Descriptor(CUDNN_BACKEND_MATMUL_DESCRIPTOR).set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT).finalize());
}

/// The result's strides say that this reshape is a transposition.
Descriptor describeTranspose(const Wiring& wiring) {
  return Descriptor(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, wiring.first)
      .set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, wiring.result);
}

Descriptor describeReduction(const Wiring& wiring, cudnnReduceTensorOp_t mode) {
  const Descriptor reduction = Descriptor(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                                   .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT)
                                   .set(CUDNN_ATTR_REDUCTION_OPERATOR, mode)
                                   .finalize();
  return Descriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, reduction)
      .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, wiring.first)
      .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, wiring.result);
}

Descriptor describePointwise(const Wiring& wiring, cudnnPointwiseMode_t mode) {
  const bool counts = mode == CUDNN_POINTWISE_GEN_INDEX;
  const cudnnDataType_t arithmetic = counts                           ? CUDNN_DATA_INT32
                                     : mode == CUDNN_POINTWISE_CMP_GE ? CUDNN_DATA_BOOLEAN
                                                                      : CUDNN_DATA_FLOAT;
  Descriptor pointwise(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  if (counts) pointwise.set(CUDNN_ATTR_POINTWISE_AXIS, int64_t{wiring.operation.kind == Kind::RowIndex ? 2 : 3});
  pointwise.set(CUDNN_ATTR_POINTWISE_MODE, mode).set(CUDNN_ATTR_POINTWISE_MATH_PREC, arithmetic).finalize();
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  if (wiring.operation.operands.size() > 1) operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, wiring.second);
  if (wiring.operation.operands.size() > 2) operation.set(CUDNN_ATTR_OPERATION_POINTWISE_TDESC, wiring.last);
  return operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, pointwise)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, wiring.first)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, wiring.result);
}

Descriptor describeOperation(const Wiring& wiring, DType dtype) {
  switch (wiring.operation.kind) {
    case Kind::MatMul: return describeMatMul(wiring);
    case Kind::Transpose: return describeTranspose(wiring);
    case Kind::ReduceMax: return describeReduction(wiring, CUDNN_REDUCE_TENSOR_MAX);
    case Kind::ReduceSum: return describeReduction(wiring, CUDNN_REDUCE_TENSOR_ADD);
    case Kind::Add: return describePointwise(wiring, CUDNN_POINTWISE_ADD);
    case Kind::Sub: return describePointwise(wiring, CUDNN_POINTWISE_SUB);
    case Kind::Mul: return describePointwise(wiring, CUDNN_POINTWISE_MUL);
    case Kind::Div: return describePointwise(wiring, CUDNN_POINTWISE_DIV);
    case Kind::Exp: return describePointwise(wiring, CUDNN_POINTWISE_EXP);
    case Kind::Log: return describePointwise(wiring, CUDNN_POINTWISE_LOG);
    case Kind::RowIndex:
    case Kind::ColumnIndex: return describePointwise(wiring, CUDNN_POINTWISE_GEN_INDEX);
    case Kind::GreaterEqual: return describePointwise(wiring, CUDNN_POINTWISE_CMP_GE);
    case Kind::Select: return describePointwise(wiring, CUDNN_POINTWISE_BINARY_SELECT);
    default:
      return dtype == DType::F64 ? describeConvolution<double>(wiring, CUDNN_DATA_DOUBLE)
                                 : describeConvolution<float>(wiring, CUDNN_DATA_FLOAT);
  }
}

/// Whether an engine gives the same bits on every run, and keeps all of float32's digits, as tensor cores do not.
bool isExact(const Descriptor& configuration, DType dtype) {
  const std::vector<Descriptor> engine =
      configuration.readParts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
  if (engine.empty()) return false;
  const auto notes = engine[0].read<cudnnBackendNumericalNote_t>(
      CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
    const bool rounds = note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE || note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC || (rounds && dtype == DType::F32);
  });
}

class Execution final : public LibraryCall {
 public:
  Execution(Device& device, cudnnHandle_t handle, const OperationGraph& graph, Descriptor plan)
      : device_(device),
        handle_(handle),
        tensors_(graph.tensors),
        plan_(std::move(plan)),
        scratchBytes_(plan_.read<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1).at(0)) {}

  int64_t scratchBytes() const override { return scratchBytes_; }

  void run(std::span<std::byte* const> tensors, std::byte* scratch) override {
    Ints ids;
    std::vector<std::byte*> addresses;
    auto next = tensors.begin();
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i].place == Place::Virtual) continue;
      ids.push_back(idOf(i));
      addresses.push_back(tensors_[i].place == Place::Memory ? *next++
                                                             : reinterpret_cast<std::byte*>(&tensors_[i].number));
    }
    device_.enter(Stream::Compute);
    const Descriptor pack = Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                                .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, addresses)
                                .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
                                .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, scratch)
                                .finalize();
    check(cudnnBackendExecute(handle_, plan_.get(), pack.get()));
  }

 private:
  Device& device_;
  cudnnHandle_t handle_;
  std::vector<OperationGraph::Tensor> tensors_;
  Descriptor plan_;
  int64_t scratchBytes_;
};

/// Takes the first engine that will do, in the order of cuDNN's heuristics. Timing could choose differently each time.
std::unique_ptr<LibraryCall> plan(Device& device, cudnnHandle_t handle, const OperationGraph& graph) {
  constexpr int64_t kMostCandidates = 256;
  const DType dtype = graph.tensors.at(0).dtype;
  std::vector<Descriptor> tensors;
  for (const OperationGraph::Tensor& tensor : graph.tensors) {
    tensors.push_back(describeTensor(tensor, idOf(tensors.size())));
  }
  std::vector<Descriptor> operations;
  for (const OperationGraph::Operation& each : graph.operations) {
    const Wiring wiring{each, tensors[each.operands.front()], tensors[each.operands[each.operands.size() > 1 ? 1 : 0]],
                        tensors[each.operands.back()], tensors[each.result]};
    if (!operations.emplace_back(describeOperation(wiring, dtype)).tryToFinalize()) return nullptr;
  }
  Descriptor whole(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  whole.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations).set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle);
  if (!whole.tryToFinalize()) return nullptr;

  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    Descriptor advice(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    advice.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, whole).set(CUDNN_ATTR_ENGINEHEUR_MODE, mode);
    if (!advice.tryToFinalize()) continue;
    for (const Descriptor& configuration :
         advice.readParts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kMostCandidates)) {
      if (!isExact(configuration, dtype)) continue;
      Descriptor chosen(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      chosen.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration).set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle);
      if (!chosen.tryToFinalize()) continue;
      auto call = std::make_unique<Execution>(device, handle, graph, std::move(chosen));
      if (call->scratchBytes() <= graph.mostScratchBytes) return call;
    }
  }
  return nullptr;
}

}  // namespace

Planner<OperationGraph> openCudnn(Device& device) {
  cudnnHandle_t created = nullptr;
  check(cudnnCreate(&created));
  const std::shared_ptr<cudnnContext> handle(created, cudnnDestroy);
  check(cudnnSetStream(created, static_cast<cudaStream_t>(device.enter(Stream::Compute))));
  return [&device, handle](const OperationGraph& graph) { return plan(device, handle.get(), graph); };
}

}  // namespace onnxfit::cuda
