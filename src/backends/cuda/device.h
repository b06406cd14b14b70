// All that the back end needs of NVIDIA's libraries, as plain data. The modules in module/ implement it, and link
// nothing of ours.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/shape.h"
#include "ir/collective.h"

namespace onnxfit::cuda {

/// A queue of work on the device. Only events order one against another.
enum class Stream : uint8_t { Compute, Upload, Network };

/// The driver's handles. They last as long as their Device.
enum class Function : uintptr_t {};
enum class Event : uintptr_t {};

/// c = a b, for `batch` column-major matrices.
struct Product {
  struct Matrix {
    bool isTransposed = false;
    int64_t leadingStride = 0;
    int64_t batchStride = 0;
    int64_t alignment = 0;  ///< Of its address, in bytes.

    auto operator<=>(const Matrix&) const = default;
  };

  DType factors;
  DType result;
  int64_t batch, m, n, k;
  Matrix a, b, c;
  bool accumulates = false;  ///< c += a b

  auto operator<=>(const Product&) const = default;
};

/// Operations that cuDNN runs as one.
struct OperationGraph {
  enum class Kind : uint8_t {
    Conv,            ///< x, w
    ConvInputGrad,   ///< dy, w
    ConvWeightGrad,  ///< x, dy
    MatMul,
    Transpose,  ///< Of the last two axes.
    ReduceMax,
    ReduceSum,
    Add,
    Sub,
    Mul,
    Div,
    Exp,
    Log,
    RowIndex,
    ColumnIndex,
    GreaterEqual,
    Select,  ///< ifTrue, ifFalse, condition
  };
  struct Tensor {
    /// Those in memory take the call's addresses in their order, which must be multiples of 16.
    enum class Place : uint8_t { Memory, Virtual, Number };

    Place place;
    DType dtype;
    Shape shape;
    Ints strides;
    float number = 0;

    auto operator<=>(const Tensor&) const = default;
  };
  struct Operation {
    Kind kind;
    std::vector<int> operands;
    int result;
    Ints strides, dilations, padding;  ///< Of a convolution, which pads both ends alike.

    auto operator<=>(const Operation&) const = default;
  };

  std::vector<Tensor> tensors;
  std::vector<Operation> operations;
  int64_t mostScratchBytes;

  auto operator<=>(const OperationGraph&) const = default;
};

/// Libraries want their working memory on such a boundary.
inline constexpr int64_t kScratchAlignment = 256;

/// A library's plan for one problem. It gives the same bits on every run, and never rounds float32 factors.
class LibraryCall {
 public:
  virtual ~LibraryCall() = default;

  virtual int64_t scratchBytes() const = 0;
  /// On the Compute stream.
  virtual void run(std::span<std::byte* const> tensors, std::byte* scratch) = 0;
};

/// One GPU. Only `wait` and the release of memory wait for it.
class Device {
 public:
  virtual ~Device() = default;

  /// The memory, and all else that a Device makes, must not outlive it.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) = 0;
  virtual std::shared_ptr<std::byte> allocatePinned(int64_t bytes) = 0;
  virtual void zero(Stream stream, std::byte* address, int64_t bytes) = 0;
  /// Either end may be on the host, and must then stay untouched until the stream has caught up.
  virtual void copy(Stream stream, std::byte* to, const std::byte* from, int64_t bytes) = 0;

  virtual Event newEvent() = 0;
  virtual void mark(Stream stream, Event event) = 0;
  /// The stream's later work waits for what came before the event's last mark.
  virtual void await(Stream stream, Event event) = 0;
  virtual void wait(Stream stream) = 0;

  /// All that `compile` depends on but the source.
  virtual std::string compilerIdentity() const = 0;
  virtual std::string compile(const std::string& source) = 0;
  virtual std::vector<Function> load(const std::string& binary, const std::vector<std::string>& names) = 0;
  /// The kernel has one parameter, which is made of these words.
  virtual void launch(Stream stream, Function function, int64_t blocks, int threads, const int64_t* words) = 0;

  /// Both overloads return null if the library has no algorithm for the problem.
  virtual std::unique_ptr<LibraryCall> plan(const Product& product) = 0;
  virtual std::unique_ptr<LibraryCall> plan(const OperationGraph& graph) = 0;

  /// Turns the work that `enqueue` gives the streams into a CUDA graph, and returns the function that launches it.
  /// That work must branch off from the Compute stream, and join it again.
  virtual std::function<void()> record(const std::function<void()>& enqueue) = 0;

  /// Makes this the calling thread's GPU, and returns the driver's handle of the stream.
  virtual void* enter(Stream stream) = 0;
};

/// The GPUs of all ranks.
class Network {
 public:
  struct Message {
    bool isSent;
    int64_t peer;
    std::byte* address;
    int64_t bytes;
  };

  /// A sum or a gathering by NCCL's own algorithms, of `count` elements for each member. An AllReduce has that many.
  struct Call {
    const std::byte* from;
    std::byte* to;
    int64_t count;
  };

  virtual ~Network() = default;

  /// One rank makes the invitation, NCCL's unique id, and all ranks then `join` with it.
  virtual std::string newInvitation() = 0;
  virtual void join(const std::string& invitation, int64_t rank, int64_t size) = 0;
  /// Moves all these at once, on the Network stream. Two ranks' messages meet in their order.
  virtual void exchange(std::span<const Message> messages) = 0;
  /// All ranks must make these groups at once, before any uses one.
  virtual void split(const Grouping& grouping) = 0;
  virtual void run(const Collective& collective, DType dtype, std::span<const Call> calls) = 0;
};

}  // namespace onnxfit::cuda

// Each module's only symbol. Their numbers change with this header.
extern "C" {
/// `localRank` is this process's place among those of its job on this machine.
[[gnu::visibility("default")]] onnxfit::cuda::Device* onnxfitOpenDevice2(int localRank);
[[gnu::visibility("default")]] onnxfit::cuda::Network* onnxfitOpenNetwork2(onnxfit::cuda::Device& device);
}
