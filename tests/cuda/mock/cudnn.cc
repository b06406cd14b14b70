// Runs an operation graph one operation at a time, by the shapes and strides in its descriptors.
#include <cudnn_graph.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <vector>

#include "mock.h"

using namespace mock;

struct cudnnContext {
  CUstream stream = nullptr;
};

namespace {

using Name = cudnnBackendAttributeName_t;
using Ints = std::vector<int64_t>;

constexpr int64_t kWorkspaceBytes = 4096;

/// Like the real ones, it keeps copies of the descriptors that it is given.
struct Descriptor {
  cudnnBackendDescriptorType_t type;
  std::map<Name, std::string> values;
  std::map<Name, std::vector<Descriptor>> parts;
  bool isFinal = false;

  const Descriptor& part(Name name) const { return parts.at(name).at(0); }
  template <class T = int64_t>
  std::vector<T> list(Name name) const {
    const auto* first = reinterpret_cast<const T*>(values.at(name).data());
    return {first, first + values.at(name).size() / sizeof(T)};
  }
  template <class T>
  T get(Name name) const {
    require(values.at(name).size() == sizeof(T), "an attribute has its documented type");
    return list<T>(name)[0];
  }
};

Descriptor& as(cudnnBackendDescriptor_t handle) { return *static_cast<Descriptor*>(handle); }

cudaDataType typeOf(const Descriptor& tensor) {
  const auto type = tensor.get<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
  if (type == CUDNN_DATA_INT32 || type == CUDNN_DATA_BOOLEAN) return CUDA_R_64F;  // These are only ever virtual.
  if (type == CUDNN_DATA_FLOAT || type == CUDNN_DATA_DOUBLE) return type == CUDNN_DATA_FLOAT ? CUDA_R_32F : CUDA_R_64F;
  return type == CUDNN_DATA_HALF ? CUDA_R_16F : CUDA_R_16BF;
}

template <class Visit>
void forEachIndex(const Ints& shape, const Visit& visit) {
  Ints index(shape.size());
  for (int64_t axis = 0; axis >= 0;) {
    visit(index);
    for (axis = std::ssize(shape) - 1; axis >= 0 && ++index[axis] == shape[axis]; --axis) index[axis] = 0;
  }
}

/// Its elements lie as its strides say, which is what gives a reshape its meaning.
struct Array {
  explicit Array(const Descriptor& tensor)
      : shape(tensor.list(CUDNN_ATTR_TENSOR_DIMENSIONS)), strides(tensor.list(CUDNN_ATTR_TENSOR_STRIDES)) {
    int64_t last = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis];
    elements.resize(last + 1);
  }

  /// Axes of size 1 broadcast.
  int64_t offset(const Ints& index) const {
    int64_t sum = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) sum += shape[axis] == 1 ? 0 : index[axis] * strides[axis];
    return sum;
  }
  double& operator[](const Ints& index) { return elements.at(offset(index)); }

  Ints shape;
  Ints strides;
  std::vector<double> elements;
};

double applyPointwise(cudnnPointwiseMode_t mode, double a, double b) {
  switch (mode) {
    case CUDNN_POINTWISE_ADD: return a + b;
    case CUDNN_POINTWISE_SUB: return a - b;
    case CUDNN_POINTWISE_MUL: return a * b;
    case CUDNN_POINTWISE_DIV: return a / b;
    case CUDNN_POINTWISE_EXP: return std::exp(a);
    case CUDNN_POINTWISE_LOG: return std::log(a);
    case CUDNN_POINTWISE_CMP_GE: return a >= b ? 1 : 0;
    default: std::abort();
  }
}

/// Calls `visit` with the elements of x, w and y of each product.
template <class Visit>
void forEachProduct(const Descriptor& window, Array& x, Array& w, Array& y, const Visit& visit) {
  const Ints strides = window.list(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
  const Ints dilations = window.list(CUDNN_ATTR_CONVOLUTION_DILATIONS);
  const Ints before = window.list(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
  const Ints after = window.list(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS);
  const int64_t rank = window.get<int64_t>(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS);
  require((rank == 2 || rank == 3) && std::ssize(x.shape) == rank + 2 && y.shape[1] == w.shape[0] &&
              window.get<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION,
          "a convolution is a correlation over two or three axes");
  for (int64_t a = 0; a < rank; ++a) {
    const int64_t room = x.shape[a + 2] + before[a] + after[a] - (w.shape[a + 2] - 1) * dilations[a] - 1;
    require(room >= 0 && y.shape[a + 2] == room / strides[a] + 1, "a convolution's output has the size that follows");
  }
  const int64_t outPerGroup = y.shape[1] / (x.shape[1] / w.shape[1]);
  Ints in(x.shape.size());
  forEachIndex(w.shape, [&](const Ints& tap) {
    Ints positions = y.shape;
    positions[1] = 1;
    forEachIndex(positions, [&](const Ints& out) {
      in[0] = out[0];
      in[1] = tap[0] / outPerGroup * w.shape[1] + tap[1];
      for (int64_t a = 0; a < rank; ++a) {
        in[a + 2] = out[a + 2] * strides[a] + tap[a + 2] * dilations[a] - before[a];
        if (in[a + 2] < 0 || in[a + 2] >= x.shape[a + 2]) return;
      }
      visit(x[in], w[tap], y.elements[y.offset(out) + tap[0] * y.strides[1]]);
    });
  });
}

class Interpreter {
 public:
  explicit Interpreter(std::map<int64_t, void*> addresses) : addresses_(std::move(addresses)) {}

  void run(const Descriptor& operation) {
    operation_ = &operation;
    switch (operation.type) {
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
        return write(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, [&](Array& y) {
          forEachProduct(operation.part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC),
                         read(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X),
                         read(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W), y,
                         [](double x, double w, double& sum) { sum += x * w; });
        });
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
        return write(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, [&](Array& dx) {
          forEachProduct(operation.part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC), dx,
                         read(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W),
                         read(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY),
                         [](double& sum, double w, double dy) { sum += w * dy; });
        });
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
        return write(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, [&](Array& dw) {
          forEachProduct(operation.part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC),
                         read(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X), dw,
                         read(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY),
                         [](double x, double& sum, double dy) { sum += x * dy; });
        });
      case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
        return write(CUDNN_ATTR_OPERATION_MATMUL_CDESC, [&](Array& c) { multiply(c); });
      case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
        return write(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, [&](Array& y) { reduce(y); });
      case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
        return write(CUDNN_ATTR_OPERATION_RESHAPE_YDESC,
                     [&](Array& y) { y.elements = read(CUDNN_ATTR_OPERATION_RESHAPE_XDESC).elements; });
      default: return write(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, [&](Array& y) { map(y); });
    }
  }

 private:
  void multiply(Array& c) {
    Array& a = read(CUDNN_ATTR_OPERATION_MATMUL_ADESC);
    Array& b = read(CUDNN_ATTR_OPERATION_MATMUL_BDESC);
    require(a.shape[3] == b.shape[2] && c.shape == Ints{a.shape[0], a.shape[1], a.shape[2], b.shape[3]},
            "the matrices fit each other");
    forEachIndex(c.shape, [&](const Ints& i) {
      const double* row = &a.elements[a.offset(i) - i[3] * a.strides[3]];
      const double* column = &b.elements[b.offset(i) - i[2] * b.strides[2]];
      double& sum = c[i];
      for (int64_t k = 0; k < a.shape[3]; ++k) sum += row[k * a.strides[3]] * column[k * b.strides[2]];
    });
  }

  void reduce(Array& y) {
    Array& x = read(CUDNN_ATTR_OPERATION_REDUCTION_XDESC);
    const bool isSum = operation_->part(CUDNN_ATTR_OPERATION_REDUCTION_DESC)
                           .get<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR) == CUDNN_REDUCE_TENSOR_ADD;
    std::ranges::fill(y.elements, isSum ? 0 : -INFINITY);
    forEachIndex(x.shape, [&](const Ints& i) { y[i] = isSum ? y[i] + x[i] : std::max(y[i], x[i]); });
  }

  void map(Array& y) {
    const auto mode = operation_->part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR)
                          .get<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
    Array& a = read(CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
    if (mode == CUDNN_POINTWISE_GEN_INDEX) {
      const auto axis =
          operation_->part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR).get<int64_t>(CUDNN_ATTR_POINTWISE_AXIS);
      return forEachIndex(y.shape, [&](const Ints& i) { y[i] = static_cast<double>(i[axis]); });
    }
    const bool isUnary = mode == CUDNN_POINTWISE_EXP || mode == CUDNN_POINTWISE_LOG;
    Array& b = isUnary ? a : read(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
    if (mode == CUDNN_POINTWISE_BINARY_SELECT) {
      Array& condition = read(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
      return forEachIndex(y.shape, [&](const Ints& i) { y[i] = condition[i] != 0 ? a[i] : b[i]; });
    }
    forEachIndex(y.shape, [&](const Ints& i) { y[i] = applyPointwise(mode, a[i], b[i]); });
  }

  void* addressOf(const Descriptor& tensor) const {
    void* address = addresses_.at(tensor.get<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID));
    require(reinterpret_cast<uintptr_t>(address) % tensor.get<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT) == 0,
            "a tensor is aligned as promised");
    return address;
  }

  Array& read(Name name) {
    const Descriptor& tensor = operation_->part(name);
    const int64_t id = tensor.get<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
    const auto [entry, isNew] = arrays_.try_emplace(id, tensor);
    Array& array = entry->second;
    if (!isNew) return array;
    if (tensor.get<char>(CUDNN_ATTR_TENSOR_IS_BY_VALUE) != 0) {
      array.elements[0] = *static_cast<float*>(addresses_.at(id));
    } else {
      const void* address = addressOf(tensor);
      const cudaDataType type = typeOf(tensor);
      forEachIndex(array.shape, [&](const Ints& i) { array[i] = load(address, type, array.offset(i)); });
    }
    return array;
  }

  void write(Name name, const std::function<void(Array&)>& compute) {
    const Descriptor& tensor = operation_->part(name);
    const cudaDataType type = typeOf(tensor);
    Array& array = arrays_.emplace(tensor.get<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID), tensor).first->second;
    compute(array);
    for (double& element : array.elements) element = rounded(type, element);
    if (tensor.get<char>(CUDNN_ATTR_TENSOR_IS_VIRTUAL) != 0) return;
    void* address = addressOf(tensor);
    forEachIndex(array.shape, [&](const Ints& i) { store(address, type, array.offset(i), array[i]); });
  }

  std::map<int64_t, void*> addresses_;
  std::map<int64_t, Array> arrays_;
  const Descriptor* operation_ = nullptr;
};

/// The engines that the heuristics offer, in their order.
enum Engine : char { kNondeterministic, kOnTensorCores, kPlain, kEngines };

Engine engineOf(const Descriptor& engine) { return engine.get<Engine>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX); }

}  // namespace

const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return "mock error"; }
void cudnnGetLastErrorString(char* message, size_t /*bytes*/) { *message = 0; }
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return *handle = new cudnnContext, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return delete handle, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* descriptor) {
  return *descriptor = new Descriptor{type}, CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return delete &as(descriptor), CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  as(descriptor).isFinal = true;
  const bool refuses = as(descriptor).type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR && setting("REFUSE", 0) != 0;
  return refuses ? (setting("REFUSE", 0) == 1 ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_BAD_PARAM)
                 : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, Name name, cudnnBackendAttributeType_t type,
                                       int64_t count, const void* elements) {
  require(!as(descriptor).isFinal, "a final descriptor does not change");
  for (int64_t i = 0; type == CUDNN_TYPE_BACKEND_DESCRIPTOR && i < count; ++i) {
    const Descriptor& part = as(static_cast<const cudnnBackendDescriptor_t*>(elements)[i]);
    require(part.isFinal, "a descriptor is final before another takes it");
    as(descriptor).parts[name].push_back(part);
  }
  const bool isWide =
      type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE;
  as(descriptor)
      .values[name]
      .assign(static_cast<const char*>(elements), count * (isWide                       ? 8
                                                           : type == CUDNN_TYPE_BOOLEAN ? 1
                                                                                        : 4));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, Name name,
                                       cudnnBackendAttributeType_t /*type*/, int64_t most, int64_t* count,
                                       void* elements) {
  const Descriptor& self = as(descriptor);
  require(self.isFinal, "only a final descriptor is read");
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    for (*count = 0; *count < std::min<int64_t>(most, kEngines); ++*count) {
      Descriptor& configuration = as(static_cast<cudnnBackendDescriptor_t*>(elements)[*count]);
      configuration = self;
      configuration.values[CUDNN_ATTR_ENGINE_GLOBAL_INDEX] = {static_cast<char>(*count)};
    }
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    as(*static_cast<cudnnBackendDescriptor_t*>(elements)) = self;
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    *count = engineOf(self) == kPlain ? 0 : 1;
    *static_cast<cudnnBackendNumericalNote_t*>(elements) =
        engineOf(self) == kOnTensorCores ? CUDNN_NUMERICAL_NOTE_TENSOR_CORE : CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
  } else {
    require(name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, "the attribute is a known one");
    *static_cast<int64_t*>(elements) = kWorkspaceBytes;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack) {
  const Descriptor& engine = as(plan).part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  const std::vector<Descriptor>& operations =
      engine.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  const auto isTensor = [](const auto& part) { return part.second[0].type == CUDNN_BACKEND_TENSOR_DESCRIPTOR; };
  const cudaDataType type = typeOf(std::ranges::find_if(operations[0].parts, isTensor)->second[0]);
  const bool isAttention = operations.size() > 1;
  require(engineOf(engine) == (type == CUDA_R_32F && !isAttention ? kPlain : kOnTensorCores),
          "the engine is the first that is deterministic and does not round float32");
  log(isAttention ? "attention" : type == CUDA_R_16BF ? "convolution bf16" : "convolution");

  std::map<int64_t, void*> addresses;
  const std::vector<void*> pointers = as(pack).list<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  for (const int64_t id : as(pack).list(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS))
    addresses.emplace(id, pointers.at(addresses.size()));
  void* workspace = as(pack).get<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  require(isOnDevice(workspace, kWorkspaceBytes), "the workspace is large enough");
  enqueue(handle->stream, [=] {
    std::memset(workspace, 0xff, kWorkspaceBytes);
    Interpreter interpreter(addresses);
    for (const Descriptor& operation : operations) interpreter.run(operation);
  });
  return CUDNN_STATUS_SUCCESS;
}
