// Messages are files in a temporary folder. A group ends only when its own have been taken, as on a GPU, so ranks that
// disagree on the order get stuck here too.
#include <nccl.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "mock.h"

namespace fs = std::filesystem;

struct ncclComm {
  fs::path folder;
  int rank;
  int size;
  std::map<std::pair<int, int>, int64_t> counts;

  fs::path nextFile(int from, int to) {
    return folder / (std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(counts[{from, to}]++));
  }
};

namespace {

struct Message {
  bool isSent;
  char* address;
  size_t bytes;
  int peer;
  ncclComm_t communicator;
  CUstream stream;
};

std::vector<Message> group;
bool isInGroup = false;

void waitUntil(const std::function<bool()>& isDone) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(100);
  for (; !isDone(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    mock::require(std::chrono::steady_clock::now() < deadline, "every message meets its other end");
  }
}

void exchange(const std::vector<Message>& messages) {
  std::vector<fs::path> sent;
  for (const auto& [isSent, address, bytes, peer, own, stream] : messages) {
    mock::require(mock::isOnDevice(address, bytes), "a message lies in device memory");
    if (!isSent) continue;
    const fs::path partial = own->folder / std::to_string(own->rank);
    std::ofstream(partial, std::ios::binary).write(address, bytes);
    fs::rename(partial, sent.emplace_back(own->nextFile(own->rank, peer)));
  }
  for (const auto& [isSent, address, bytes, peer, own, stream] : messages) {
    if (isSent) continue;
    const fs::path path = own->nextFile(peer, own->rank);
    waitUntil([&] { return fs::exists(path); });
    mock::require(fs::file_size(path) == bytes, "both ends of a message have the same size");
    std::ifstream(path, std::ios::binary).read(address, bytes);
    fs::remove(path);
  }
  for (const fs::path& path : sent) waitUntil([&] { return !fs::exists(path); });
}

ncclResult_t add(const Message& message, ncclDataType_t type) {
  const ncclComm& own = *message.communicator;
  mock::require(isInGroup && type == ncclUint8 && message.peer != own.rank && message.peer < own.size,
                "a message is bytes for another rank, in a group");
  return group.push_back(message), ncclSuccess;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "mock error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  (fs::temp_directory_path() / "mock-nccl-XXXXXX").string().copy(id->internal, sizeof id->internal - 1);
  return mkdtemp(id->internal) != nullptr ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId id, int rank) {
  return *communicator = new ncclComm{id.internal, rank, size}, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  std::error_code ignored;
  fs::remove(communicator->folder, ignored);
  return delete communicator, ncclSuccess;
}

ncclResult_t ncclGroupStart() { return isInGroup = true, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  isInGroup = false;
  mock::log("exchange");
  CUstream stream = group.at(0).stream;
  mock::enqueue(stream, [messages = std::exchange(group, {})] { exchange(messages); });
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* address, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return add({true, static_cast<char*>(const_cast<void*>(address)), count, peer, communicator, stream}, type);
}

ncclResult_t ncclRecv(void* address, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return add({false, static_cast<char*>(address), count, peer, communicator, stream}, type);
}
