#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "mock.h"

/// What was asked of the streams during a capture. A launch of the graph asks it again.
struct CUgraph_st {
  CUstream origin;
  std::vector<std::function<void()>> requests;
  /// For each stream that has branched off: how much work it has got, and for how much of that the origin waits.
  std::map<CUstream, std::pair<int, int>> branches;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  std::deque<std::function<void()>> queue;
  int64_t done = 0;
  CUgraph capture = nullptr;

  int64_t end() const { return done + std::ssize(queue); }
  void runUpTo(int64_t position) {
    for (; done < position; ++done) {
      queue.front()();
      queue.pop_front();
    }
  }
};

struct CUevent_st {
  CUstream stream = nullptr;
  int64_t position = 0;
  CUgraph capture = nullptr;
};

namespace mock {
namespace {

std::recursive_mutex mutex;
std::map<const char*, int64_t> deviceMemory;
std::map<const char*, int64_t> pinnedMemory;
int64_t usedBytes = 0;
thread_local bool hasContext = false;
thread_local bool isCapturing = false;

using Lock = std::lock_guard<std::recursive_mutex>;

bool isIn(const std::map<const char*, int64_t>& memory, const void* address, int64_t bytes) {
  auto next = memory.upper_bound(static_cast<const char*>(address));
  return next != memory.begin() && (--next, static_cast<const char*>(address) + bytes <= next->first + next->second);
}

void requireIdleContext() {
  require(hasContext, "the calling thread has a context");
  require(!isCapturing, "nothing is allocated, loaded or awaited during a capture");
}

int64_t memoryBytes() { return setting("MEMORY", 16'000'000'000); }

char* map(int64_t bytes, int protection) {
  return static_cast<char*>(mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

void protectDeviceMemory(int protection) {
  for (const auto& [address, bytes] : deviceMemory) mprotect(const_cast<char*>(address), bytes, protection);
}

/// Only here can anything touch device memory.
void catchUp(CUstream stream) {
  requireIdleContext();
  if (stream->queue.empty()) return;
  protectDeviceMemory(PROT_READ | PROT_WRITE);
  stream->runUpTo(stream->end());
  protectDeviceMemory(PROT_NONE);
}

}  // namespace

int64_t setting(const std::string& name, int64_t otherwise) {
  const char* text = std::getenv(("MOCK_CUDA_" + name).c_str());
  return text != nullptr ? std::atoll(text) : otherwise;
}

void log(const std::string& line) {
  if (const char* path = std::getenv("MOCK_CUDA_LOG")) std::ofstream(path, std::ios::app) << line + "\n";
}

void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "mock CUDA: this rule was broken: %s\n", rule);
  std::abort();
}

bool isOnDevice(const void* address, int64_t bytes) { return isIn(deviceMemory, address, bytes); }

void enqueue(CUstream stream, std::function<void()> work) {
  const Lock lock(mutex);
  require(hasContext && stream != nullptr, "work goes to a stream of the calling thread's context");
  require(isCapturing == (stream->capture != nullptr), "during a capture, work goes to its streams alone");
  if (stream->capture != nullptr) {
    stream->capture->requests.emplace_back([stream, work] { enqueue(stream, work); });
    ++stream->capture->branches[stream].first;
  } else if (setting("IDLE", 0) == 0) {
    stream->queue.push_back(std::move(work));
  }
}

}  // namespace mock

using namespace mock;

CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return *text = "mock error", CUDA_SUCCESS; }
CUresult cuInit(unsigned /*flags*/) { return setting("GPUS", 1) > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return *version = setting("DRIVER", CUDA_VERSION), CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = setting("GPUS", 1), CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  require(ordinal < setting("GPUS", 1), "the device exists");
  log("device " + std::to_string(*device = ordinal));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const int architecture = setting("ARCHITECTURE", 80);
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? architecture / 10 : architecture % 10;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
  return *context = reinterpret_cast<CUcontext>(&mutex), CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) { return hasContext = context != nullptr, CUDA_SUCCESS; }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return *total = memoryBytes(), *free = *total - usedBytes, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  const Lock lock(mutex);
  requireIdleContext();
  require(bytes > 0, "an allocation is not empty");
  if (usedBytes + static_cast<int64_t>(bytes) > memoryBytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  char* memory = map(bytes, PROT_NONE);
  usedBytes += deviceMemory[memory] = bytes;
  log("allocate");
  return *address = reinterpret_cast<CUdeviceptr>(memory), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  const Lock lock(mutex);
  requireIdleContext();
  auto* memory = reinterpret_cast<char*>(address);
  munmap(memory, deviceMemory.at(memory));
  usedBytes -= deviceMemory.extract(memory).mapped();
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  const Lock lock(mutex);
  requireIdleContext();
  *address = map(bytes, PROT_READ | PROT_WRITE);
  pinnedMemory[static_cast<char*>(*address)] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
  const Lock lock(mutex);
  munmap(address, pinnedMemory.extract(static_cast<char*>(address)).mapped());
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  enqueue(stream, [=, memory = reinterpret_cast<char*>(address)] {
    require(isOnDevice(memory, bytes), "a fill stays within device memory");
    // Large blocks are mostly never used, and need not be touched.
    const bool isWhole = deviceMemory.contains(memory) && deviceMemory[memory] == static_cast<int64_t>(bytes);
    value == 0 && isWhole ? void(madvise(memory, bytes, MADV_DONTNEED)) : void(std::memset(memory, value, bytes));
  });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const Lock lock(mutex);
  auto* target = reinterpret_cast<char*>(to);
  auto* source = reinterpret_cast<char*>(from);
  const bool isUpload = !isOnDevice(source, bytes);
  require(!isUpload || (isIn(pinnedMemory, source, bytes) && isOnDevice(target, bytes)),
          "an upload is from pinned memory");
  log(isUpload ? "upload" : isOnDevice(target, bytes) ? "copy" : "download");
  enqueue(stream, [=] { std::memcpy(target, source, bytes); });
  return CUDA_SUCCESS;
}

// Streams and events are never freed, since queued work may still name them.
CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) { return *stream = new CUstream_st, CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream /*stream*/) { return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) { return *event = new CUevent_st, CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent /*event*/) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
  const Lock lock(mutex);
  log("wait");
  catchUp(stream);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  CUgraph graph = stream->capture;
  *event = {stream, graph != nullptr ? graph->branches[stream].first : stream->end(), graph};
  if (graph != nullptr) graph->requests.emplace_back([=] { cuEventRecord(event, stream); });
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  require(isCapturing == (event->capture != nullptr), "no event crosses the border of a capture");
  if (CUgraph graph = event->capture) {
    stream->capture = graph;
    graph->branches.try_emplace(stream);
    graph->requests.emplace_back([=] { cuStreamWaitEvent(stream, event, 0); });
    int& awaited = graph->branches[event->stream].second;
    if (stream == graph->origin) awaited = std::max<int>(awaited, event->position);
  } else if (event->stream != nullptr) {
    enqueue(stream, [mark = *event] { mark.stream->runUpTo(mark.position); });
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  requireIdleContext();
  log("capture");
  isCapturing = true;
  stream->capture = new CUgraph_st{stream, {}, {{stream, {}}}};
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  log("end of capture");
  isCapturing = false;
  *graph = stream->capture;
  for (const auto& [branch, work] : (*graph)->branches) {
    require(branch == stream || work.first == work.second, "every branch of a capture joins its origin");
    branch->capture = nullptr;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long /*flags*/) {
  return *instance = new CUgraphExec_st{*graph}, CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec instance) { return delete instance, CUDA_SUCCESS; }

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  require(stream == instance->origin, "a graph runs on the stream that it came from");
  log("replay");
  for (const std::function<void()>& request : instance->requests) request();
  return CUDA_SUCCESS;
}

/// The stand-in for NVRTC makes a binary that is the length of a shared library, and then that library.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  requireIdleContext();
  if (setting("IDLE", 0) != 0) return *module = nullptr, CUDA_SUCCESS;
  // The kernels call this library.
  Dl_info self{};
  dladdr(&mutex, &self);
  dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  int64_t bytes = 0;
  std::memcpy(&bytes, image, sizeof bytes);
  const std::string path = "/proc/self/fd/" + std::to_string(memfd_create("kernels", MFD_CLOEXEC));
  std::ofstream(path, std::ios::binary).write(static_cast<const char*>(image) + sizeof bytes, bytes);
  *module = static_cast<CUmodule>(dlopen(path.c_str(), RTLD_NOW));
  require(*module != nullptr, dlerror());
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return module != nullptr && dlclose(module), CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (module == nullptr) return *function = nullptr, CUDA_SUCCESS;
  *function = static_cast<CUfunction>(dlsym(module, ("enter_" + std::string(name)).c_str()));
  return *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned gridY, unsigned gridZ, unsigned threads,
                        unsigned blockY, unsigned blockZ, unsigned sharedBytes, CUstream stream, void** parameters,
                        void** extra) {
  require(blocks > 0 && threads > 0, "a grid is not empty");
  require(gridY * gridZ * blockY * blockZ == 1 && sharedBytes == 0 && extra == nullptr, "a launch is a plain one");
  log("launch");
  const auto enter = reinterpret_cast<long (*)(const void*)>(function);
  const auto* first = static_cast<const int64_t*>(parameters[0]);
  const std::vector<int64_t> words(first, first + (enter != nullptr ? enter(nullptr) / 8 : 0));
  require(words.size() * 8 <= 4096, "a kernel's parameters take at most 4 KB");
  enqueue(stream, [=] { playGrid(blocks, threads, [&] { enter(words.data()); }); });
  return CUDA_SUCCESS;
}
