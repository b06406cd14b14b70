#include <cuda.h>

#include <algorithm>
#include <array>

#include "backends/cuda/module/libraries.h"
#include "base/error.h"

namespace onnxfit::cuda {
namespace {

/// The first architecture with bfloat16.
constexpr int kOldestArchitecture = 80;

const char* describe(CUresult result) {
  const char* text = nullptr;
  return cuGetErrorString(result, &text) == CUDA_SUCCESS ? text : "an unknown error";
}

void check(CUresult result) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    reject("the GPU has too little memory left. Try a smaller --batch-size, --accumulate or --recompute all.");
  }
  if (result != CUDA_SUCCESS) fail("the CUDA driver failed: {}", describe(result));
}

CUdeviceptr onDevice(const std::byte* address) { return reinterpret_cast<CUdeviceptr>(address); }

CUdevice chooseDevice(int localRank) {
  const CUresult result = cuInit(0);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NO_DEVICE) {
    reject("--device cuda found no working NVIDIA driver ({}). See what nvidia-smi says.", describe(result));
  }
  int count = 0;
  if (result == CUDA_SUCCESS) check(cuDeviceGetCount(&count));
  if (count == 0) reject("--device cuda found a driver, but no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  int version = 0;
  check(cuDriverGetVersion(&version));
  if (version / 1000 < CUDA_VERSION / 1000) {
    reject("the NVIDIA driver is for CUDA {}, but onnxfit was built with CUDA {}. Update the driver.", version / 1000,
           CUDA_VERSION / 1000);
  }
  // A launcher may show each rank its own GPU alone.
  if (count > 1 && (localRank < 0 || localRank >= count)) {
    reject("this machine has {} GPUs, and more ranks than that. Start one rank for each GPU.", count);
  }
  CUdevice device = 0;
  check(cuDeviceGet(&device, count == 1 ? 0 : localRank));
  return device;
}

int architectureOf(CUdevice device) {
  int major = 0;
  int minor = 0;
  check(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  check(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
  if (10 * major + minor < kOldestArchitecture) {
    reject("--device cuda needs a GPU of compute capability 8.0 or more, and this one has {}.{}.", major, minor);
  }
  return 10 * major + minor;
}

class Gpu final : public Device {
 public:
  explicit Gpu(CUdevice device) : architecture_(architectureOf(device)) {
    // The libraries work in the primary context. It is never released, since making it again takes long.
    check(cuDevicePrimaryCtxRetain(&context_, device));
    check(cuCtxSetCurrent(context_));
    for (CUstream& stream : streams_) check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  }

  ~Gpu() override {
    drain();
    cublas_ = {};
    cudnn_ = {};
    for (CUmodule module : modules_) cuModuleUnload(module);
    for (CUevent event : events_) cuEventDestroy(event);
    for (CUstream stream : streams_) cuStreamDestroy(stream);
  }

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    makeCurrent();
    CUdeviceptr address = 0;
    const CUresult result = cuMemAlloc(&address, std::max<int64_t>(bytes, 1));
    if (size_t free = 0, total = 0; result == CUDA_ERROR_OUT_OF_MEMORY && cuMemGetInfo(&free, &total) == CUDA_SUCCESS) {
      reject(
          "the GPU has too little memory: {:.2f} GB more are needed, and {:.2f} of its {:.2f} GB are free. Try a "
          "smaller --batch-size, --accumulate or --recompute all.",
          static_cast<double>(bytes) / 1e9, static_cast<double>(free) / 1e9, static_cast<double>(total) / 1e9);
    }
    check(result);
    return {reinterpret_cast<std::byte*>(address), [this](std::byte* memory) {
              drain();
              cuMemFree(onDevice(memory));
            }};
  }

  std::shared_ptr<std::byte> allocatePinned(int64_t bytes) override {
    makeCurrent();
    void* address = nullptr;
    const CUresult result = cuMemHostAlloc(&address, std::max<int64_t>(bytes, 1), 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) reject("the host cannot pin {} bytes of memory for the GPU.", bytes);
    check(result);
    return {static_cast<std::byte*>(address), [this](std::byte* memory) {
              drain();
              cuMemFreeHost(memory);
            }};
  }

  void zero(Stream stream, std::byte* address, int64_t bytes) override {
    if (bytes > 0) check(cuMemsetD8Async(onDevice(address), 0, bytes, use(stream)));
  }

  void copy(Stream stream, std::byte* to, const std::byte* from, int64_t bytes) override {
    if (bytes > 0) check(cuMemcpyAsync(onDevice(to), onDevice(from), bytes, use(stream)));
  }

  Event newEvent() override {
    makeCurrent();
    CUevent event = nullptr;
    check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    events_.push_back(event);
    return Event{reinterpret_cast<uintptr_t>(event)};
  }

  void mark(Stream stream, Event event) override {
    check(cuEventRecord(reinterpret_cast<CUevent>(event), use(stream)));
  }
  void await(Stream stream, Event event) override {
    check(cuStreamWaitEvent(use(stream), reinterpret_cast<CUevent>(event), 0));
  }
  void wait(Stream stream) override { check(cuStreamSynchronize(use(stream))); }

  std::string compilerIdentity() const override { return nvrtcIdentity(architecture_); }
  std::string compile(const std::string& source) override { return compileWithNvrtc(source, architecture_); }

  std::vector<Function> load(const std::string& binary, const std::vector<std::string>& names) override {
    makeCurrent();
    CUmodule module = nullptr;
    check(cuModuleLoadData(&module, binary.data()));
    modules_.push_back(module);
    std::vector<Function> functions;
    for (const std::string& name : names) {
      CUfunction function = nullptr;
      check(cuModuleGetFunction(&function, module, name.c_str()));
      functions.push_back(Function{reinterpret_cast<uintptr_t>(function)});
    }
    return functions;
  }

  void launch(Stream stream, Function function, int64_t blocks, int threads, const int64_t* words) override {
    if (blocks > INT32_MAX) fail("a kernel of {} blocks is too large for the GPU", blocks);
    void* parameter = const_cast<int64_t*>(words);
    check(cuLaunchKernel(reinterpret_cast<CUfunction>(function), blocks, 1, 1, threads, 1, 1, 0, use(stream),
                         &parameter, nullptr));
  }

  std::unique_ptr<LibraryCall> plan(const Product& product) override {
    makeCurrent();
    if (!cublas_) cublas_ = openCublas(*this);
    return cublas_(product);
  }

  std::unique_ptr<LibraryCall> plan(const OperationGraph& graph) override {
    makeCurrent();
    if (!cudnn_) cudnn_ = openCudnn(*this);
    return cudnn_(graph);
  }

  std::function<void()> record(const std::function<void()>& enqueue) override {
    CUstream stream = use(Stream::Compute);
    // Other threads, such as NCCL's or a host program's, stay free to call the driver.
    check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    std::exception_ptr failure;
    try {
      enqueue();
    } catch (...) {
      failure = std::current_exception();
    }
    CUgraph graph = nullptr;
    const CUresult result = cuStreamEndCapture(stream, &graph);
    const std::unique_ptr<CUgraph_st, decltype(&cuGraphDestroy)> owner(graph, cuGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check(result);

    CUgraphExec instance = nullptr;
    check(cuGraphInstantiateWithFlags(&instance, graph, 0));
    const std::shared_ptr<CUgraphExec_st> shared(instance, [this](CUgraphExec unused) {
      drain();
      cuGraphExecDestroy(unused);
    });
    return [this, shared] { check(cuGraphLaunch(shared.get(), use(Stream::Compute))); };
  }

  void* enter(Stream stream) override { return use(stream); }

 private:
  void makeCurrent() { check(cuCtxSetCurrent(context_)); }

  CUstream use(Stream stream) {
    makeCurrent();
    return streams_[static_cast<size_t>(stream)];
  }

  /// An error that this ignores stays with the context, and the next call reports it.
  void drain() noexcept {
    cuCtxSetCurrent(context_);
    for (CUstream stream : streams_) cuStreamSynchronize(stream);
  }

  int architecture_;
  CUcontext context_ = nullptr;
  std::array<CUstream, 3> streams_{};
  std::vector<CUevent> events_;
  std::vector<CUmodule> modules_;
  Planner<Product> cublas_;
  Planner<OperationGraph> cudnn_;
};

}  // namespace
}  // namespace onnxfit::cuda

onnxfit::cuda::Device* onnxfitOpenDevice2(int localRank) {
  return new onnxfit::cuda::Gpu(onnxfit::cuda::chooseDevice(localRank));
}
