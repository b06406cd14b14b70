// Stand-ins for NVIDIA's libraries, which do on the host what the documentation says that those do on a GPU. They abort
// on what the documentation forbids. Environment variables that start with MOCK_CUDA_ describe the machine:
//
//   GPUS, MEMORY, ARCHITECTURE  Their number (1), the bytes of each (16 GB), and their compute capability (80).
//   IDLE                        1: work is accepted and never done, for models that are too large for that.
//   REFUSE                      1: cuBLASLt and cuDNN have no algorithm for anything.
//   LOG                         A file that gets a line for each launch, library call, wait and so on.
//   SOURCES                     A folder that gets each source that is compiled.
#pragma once

#include <cuda.h>
#include <library_types.h>

#include <cstdint>
#include <functional>
#include <string>

namespace mock {

int64_t setting(const std::string& name, int64_t otherwise);
void log(const std::string& line);
void require(bool condition, const char* rule);

/// Work is done as late as the streams' order allows, which is when the host waits for it.
void enqueue(CUstream stream, std::function<void()> work);
bool isOnDevice(const void* address, int64_t bytes);

/// Calls `thread` for every thread of a grid, with the blocks in reverse.
void playGrid(unsigned blocks, unsigned threads, const std::function<void()>& thread);

int64_t widthOf(cudaDataType type);
/// These two check that the element is on the device.
double load(const void* elements, cudaDataType type, int64_t index);
void store(void* elements, cudaDataType type, int64_t index, double value);
/// What is left of a value that is stored in this type.
double rounded(cudaDataType type, double value);

}  // namespace mock
