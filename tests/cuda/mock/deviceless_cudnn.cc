// The real cuDNN, which can check a graph, choose an engine and build its plan for a GPU that it is only told about.
// This hands it such a description wherever it would get a handle. Nothing is executed.
#include <cudnn_graph.h>
#include <dlfcn.h>

#include <filesystem>
#include <string>

#include "mock.h"

namespace {

void* realSymbol(const char* name) {
  static void* library = dlopen(std::filesystem::path(REAL_CUDNN).replace_filename("libcudnn_graph.so.9").c_str(),
                                RTLD_NOW | RTLD_DEEPBIND);
  mock::require(library != nullptr, "the real cuDNN loads");
  return dlsym(library, name);
}

#define REAL(function) reinterpret_cast<decltype(&(function))>(realSymbol(#function))

/// An A100 or an H100.
cudnnBackendDescriptor_t describeDevice() {
  const std::string json =
      std::string(mock::setting("ARCHITECTURE", 80) == 90
                      ? R"({"deviceVer": 900, "multiProcessorCount": 132, "maxSharedMemoryPerBlockOptin": 232448,)"
                      : R"({"deviceVer": 800, "multiProcessorCount": 108, "maxSharedMemoryPerBlockOptin": 166912,)") +
      R"("warpSize": 32, "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
         "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
         "maxThreadsPerSM": 2048, "totalGlobalMem": 80000000000, "l2CacheSize": 41943040, "smClockRateKHz": 1410000,
         "memClockRateKHz": 1593000, "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
         "supportCoopLaunch": 1, "pciDeviceId": 0, "isTccDriver": 0, "cudaDeviceId": 0, "deviceName": "described",
         "driverVer": )" +
      std::to_string(CUDA_VERSION) + "}";
  cudnnBackendDescriptor_t device = nullptr;
  REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &device);
  REAL(cudnnBackendSetAttribute)
  (device, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, std::ssize(json), json.c_str());
  mock::require(REAL(cudnnBackendFinalize)(device) == CUDNN_STATUS_SUCCESS, "cuDNN takes the description of a GPU");
  return device;
}

cudnnStatus_t giveDevice(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name) {
  static cudnnBackendDescriptor_t device = describeDevice();
  return REAL(cudnnBackendSetAttribute)(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &device);
}

}  // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return *handle = nullptr, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnDestroy(cudnnHandle_t /*handle*/) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t /*handle*/, cudaStream_t /*stream*/) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnBackendExecute(cudnnHandle_t /*handle*/, cudnnBackendDescriptor_t /*plan*/,
                                  cudnnBackendDescriptor_t /*pack*/) {
  return CUDNN_STATUS_SUCCESS;
}

const char* cudnnGetErrorString(cudnnStatus_t status) { return REAL(cudnnGetErrorString)(status); }
void cudnnGetLastErrorString(char* message, size_t bytes) { REAL(cudnnGetLastErrorString)(message, bytes); }
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return REAL(cudnnBackendDestroyDescriptor)(descriptor);
}
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  return REAL(cudnnBackendFinalize)(descriptor);
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* descriptor) {
  if (type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) mock::log("graph");
  const cudnnStatus_t status = REAL(cudnnBackendCreateDescriptor)(type, descriptor);
  return type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR ? giveDevice(*descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP)
                                                     : status;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* elements) {
  if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE) return giveDevice(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, elements);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t most, int64_t* count, void* elements) {
  const cudnnStatus_t status = REAL(cudnnBackendGetAttribute)(descriptor, name, type, most, count, elements);
  // Only a plan that was built is asked this.
  if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)
    mock::log(("plan " + std::to_string(*static_cast<int64_t*>(elements))).c_str());
  return status;
}
