#include "backends/cuda/backend.h"

#include <algorithm>
#include <set>
#include <sstream>
#include <utility>

#include "backends/cuda/collectives.h"
#include "backends/cuda/kernel_cache.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/lowering.h"
#include "backends/cuda/modules.h"
#include "backends/cuda/uploader.h"
#include "base/error.h"
#include "comm/launch.h"
#include "passes/passes.h"

namespace onnxfit {
namespace cuda {
namespace {

/// Loops and library calls take any strides. The other kernels flatten some of their axes.
Form formOf(const Node& whole, size_t slot) {
  const Node& node = coreOf(whole);
  const bool isResult = slot >= whole.operands.size();
  if (isAccumulation(node)) return slot >= 2 ? Form::RowMajor : Form::Any;
  if (node.op >= Op::Conv && node.op <= Op::SumPoolGrad) return Form::ChannelsLast;
  switch (node.op) {
    case Op::ScatterAdd:
    case Op::Scatter: return slot == 0 ? Form::Any : Form::RowMajor;
    case Op::MatMul: return isResult ? Form::RowMajor : Form::Any;
    case Op::Gather:
    case Op::CheckIndex:
    case Op::Unique:
    case Op::ArgSort:
    case Op::CumSum:
    case Op::Random:
    case Op::Softmax:
    case Op::SoftmaxGrad: return Form::RowMajor;
    case Op::CrossEntropy:
    case Op::CrossEntropyGrad:
    case Op::LayerNorm:
    case Op::LayerNormGrad: return slot == 0 || isResult ? Form::RowMajor : Form::Any;
    default: return Form::Any;
  }
}

std::optional<Creator> creatorOf(const Node& node, size_t operand) {
  const Box whole = Box::whole(node.operands[operand].shape());
  if (!isConvolution(node.op)) return matrixOrTableCreator(node, operand);
  return Creator{Creator::Kind::Convolution, Packing::inOrder(whole, channelsLastOrder(whole.rank()))};
}

class RoutineKernel final : public Kernel {
 public:
  RoutineKernel(Routine routine, Launcher& launcher) : routine_(std::move(routine)), launcher_(launcher) {}

  int64_t scratchBytes() const override { return Launcher::scratchBytes(routine_); }
  void run(const KernelArguments& arguments) override { launcher_.run(routine_, arguments); }

 private:
  Routine routine_;
  Launcher& launcher_;
};

/// Runs on the Network stream, beside the kernels that come between its start and its finish.
class NetworkExchange final : public Exchange {
 public:
  NetworkExchange(const Node& node, CollectivePlan plan, Device& device, const std::unique_ptr<Network>& network,
                  Launcher& compute, std::byte* fault)
      : node_(node),
        plan_(std::move(plan)),
        device_(device),
        network_(network),
        compute_(compute),
        launcher_(device, Stream::Network, fault),
        event_(device.newEvent()) {}

  void start(const KernelArguments& arguments) override {
    compute_.flush();
    device_.mark(Stream::Compute, event_);
    device_.await(Stream::Network, event_);
    exchange(plan_.before, arguments);
    for (const Routine& routine : plan_.routines) launcher_.run(routine, arguments);
    launcher_.flush();
    exchange(plan_.after, arguments);
    std::vector<Network::Call> calls;
    for (const auto& [from, to, count] : plan_.calls)
      calls.push_back({resolve(from, arguments), resolve(to, arguments), count});
    if (!calls.empty()) network_->run(Collective::of(node_), node_.types[0].dtype, calls);
    launcher_.run(plan_.unpadding, arguments);
    launcher_.flush();
    device_.mark(Stream::Network, event_);
  }

  void finish() override { device_.await(Stream::Compute, event_); }

 private:
  void exchange(const std::vector<CollectivePlan::Message>& planned, const KernelArguments& arguments) {
    std::vector<Network::Message> messages;
    for (const auto& [isSent, peer, start, bytes] : planned) {
      messages.push_back({isSent, peer, resolve(start, arguments), bytes});
    }
    if (!messages.empty()) network_->exchange(messages);
  }

  const Node& node_;
  CollectivePlan plan_;
  Device& device_;
  const std::unique_ptr<Network>& network_;
  Launcher& compute_;
  Launcher launcher_;
  Event event_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(bool followsReaders, int64_t mostAttentionBytes)
      : followsReaders_(followsReaders), context_{LibraryPlans(*device_), mostAttentionBytes} {}

  DeviceMemory allocate(int64_t bytes) override {
    DeviceMemory memory = device_->allocate(bytes);
    device_->zero(Stream::Compute, memory.get(), bytes);
    return memory;
  }

  void upload(std::byte* to, Bytes from) override { uploader_.upload(to, from); }
  void expectUploads(const NamedTensors& tensors) override { uploader_.sendAhead(tensors); }
  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    launcher_.flush();
    device_->copy(Stream::Compute, to, from, bytes);
  }

  void download(std::span<std::byte> to, const std::byte* from) override {
    copy(to.data(), from, std::ssize(to));
    wait();
  }

  void wait() override {
    Fault fault;
    copy(reinterpret_cast<std::byte*>(&fault), fault_.get(), sizeof fault);
    device_->wait(Stream::Compute);
    uploader_.recycle();
    if (fault.check == 0) return;
    device_->zero(Stream::Compute, fault_.get(), sizeof fault);
    context_.checks.at(fault.check - 1).check(fault.index);
  }

  bool isAsynchronous() const override { return true; }
  bool wantsOptimisation() const override { return true; }
  bool hasKernel(const Node& node) const override {
    if (isAttention(node.op) && !isRounded(node)) {
      context_.noteSlowPath(node,
                            formatMessage("attention is fused only with --precision bf16, a mask that is added, and "
                                          "heads of 8, 16, ... 128. Its memory grows with the square of the length."));
    }
    return canLower(node);
  }
  std::vector<std::string> slowPaths() const override { return context_.slowPaths; }
  bool accumulatesInProducts() const override { return true; }
  /// A chunk must fill the GPU, which has memory to spare.
  ChunkLimits chunkLimits() const override { return {.rows = 4096, .smallestLogitsBytes = 1 << 30}; }
  bool canFuse(const Node& node) const override { return loopShapeOf(node).has_value(); }

  bool canOverwrite(const Node& node, size_t operand, size_t result) const override {
    // The compiler may reorder a load and a store of different types.
    if (node.operands[operand].dtype() != node.types[result].dtype) return false;
    if (loopShapeOf(node) || node.op == Op::CheckIndex || node.op == Op::Softmax || node.op == Op::SoftmaxGrad)
      return true;
    if (isAccumulation(node)) return operand == 2;
    const bool takesFirst = node.op == Op::ScatterAdd || node.op == Op::Scatter || node.op == Op::CrossEntropyGrad;
    return takesFirst && operand == 0 && result == 0;
  }

  LayoutRules layoutRules() const override {
    return {.operand = formOf,
            .result = [](const Node& node, size_t result) { return formOf(node, node.operands.size() + result); },
            .creator = creatorOf,
            .followsReaders = followsReaders_};
  }

  bool wantsRounded(const Node& node) const override {
    return isConvolution(node.op) || hasAttentionPlan(node, context_);
  }

  /// The loops that will be flat: over whole tensors and scalars, with sums over everything or none.
  bool launchesTogether(const Node& node) const override {
    const std::optional<Shape> shape = loopShapeOf(node);
    const auto isFlat = [&](int64_t size) { return size == 1 || size == elementCount(*shape); };
    const auto readsFlat = [&](Value x) { return x.op() != Op::Broadcast || isFlat(x.operand(0).size()); };
    return shape && std::ranges::all_of(node.types, isFlat, &TensorType::size) &&
           std::ranges::all_of(node.operands, readsFlat);
  }

  std::unique_ptr<Kernel> compile(const KernelSpec& spec) override {
    Routine routine = lower(spec, context_);
    requestKernels(routine);
    return std::make_unique<RoutineKernel>(std::move(routine), launcher_);
  }

  std::unique_ptr<Exchange> prepare(const KernelSpec& collective, Communicator& communicator) override {
    if (communicator.size() > 1 && !findLaunch()) {
      reject("--device cuda takes one process for each GPU. Start them with mpirun -n {}.", communicator.size());
    }
    if (communicator.size() > 1 && !network_) network_ = openNetwork(*device_);
    CollectivePlan plan = planCollective(collective, communicator.rank());
    for (Routine& routine : plan.routines) requestKernels(routine);
    requestKernels(plan.unpadding);
    if (goesToLibrary(collective.node)) groups_.insert(Collective::of(collective.node).grouping);
    return std::make_unique<NetworkExchange>(collective.node, std::move(plan), *device_, network_, launcher_,
                                             fault_.get());
  }

  void connect(Communicator& communicator) override {
    if (!network_) return;
    if (!std::exchange(isConnected_, true)) {
      const std::string invitation =
          communicator.gatherText(communicator.rank() == 0 ? network_->newInvitation() : "")[0];
      network_->join(invitation, communicator.rank(), communicator.size());
    }
    // Every rank takes part in making a group, also one that only another stage needs.
    std::string own;
    for (const Grouping& each : groups_) own += fmt::format("{} {} ", each.stride, each.size);
    for (const std::string& wanted : communicator.gatherText(own)) {
      std::istringstream numbers(wanted);
      for (Grouping each{communicator.size()}; numbers >> each.stride >> each.size;) network_->split(each);
    }
  }

  Replay record(const std::function<void()>& run) override { return device_->record(run); }

  void beginRun() override {
    kernels_.compileNew();
    uploader_.forget();
  }

  void submit() override { launcher_.flush(); }

 private:
  void requestKernels(Routine& routine) {
    for (auto& step : routine.steps) {
      if (auto* launch = std::get_if<Launch>(&step))
        launch->function = kernels_.request(std::exchange(launch->text, {}));
    }
  }

  bool followsReaders_;
  std::unique_ptr<Device> device_ = openDevice();
  std::unique_ptr<Network> network_;
  bool isConnected_ = false;
  std::set<Grouping> groups_;
  mutable Context context_;
  KernelCache kernels_{*device_};
  Uploader uploader_{*device_};
  // Declared after the other owners of memory, so it is released first, which waits for all work on the device.
  DeviceMemory fault_ = allocate(sizeof(Fault));
  Launcher launcher_{*device_, Stream::Compute, fault_.get()};
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> makeCudaBackend(bool activationsFollowReaders, int64_t mostAttentionBytes) {
  return std::make_unique<cuda::CudaBackend>(activationsFollowReaders, mostAttentionBytes);
}

}  // namespace onnxfit
