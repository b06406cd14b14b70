// Messages are files in a temporary folder. A group ends only when its own have been taken, as on a GPU, so ranks that
// disagree on the order get stuck here too.
#include <nccl.h>

#include <algorithm>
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
  int splits = 0;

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
std::vector<std::function<void()>> collectives;
CUstream streamOfGroup = nullptr;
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
  mock::require(mock::isOnDevice(message.address, message.bytes), "a message lies in device memory");
  streamOfGroup = message.stream;
  return group.push_back(message), ncclSuccess;
}

/// Every rank's bytes, one after another.
std::vector<char> gathered(ncclComm_t own, const void* from, size_t bytes) {
  std::vector<char> all(own->size * bytes);
  char* mine = all.data() + own->rank * bytes;
  std::copy_n(static_cast<const char*>(from), bytes, mine);
  std::vector<Message> messages;
  for (int peer = 0; peer < own->size; ++peer) {
    if (peer != own->rank)
      messages.insert(messages.end(), {{true, mine, bytes, peer, own}, {false, &all[peer * bytes], bytes, peer, own}});
  }
  exchange(messages);
  return all;
}

/// Sums `whole` elements of each rank, last rank first, and keeps `count` of them from `first` on.
template <class T>
void sum(ncclComm_t own, const void* from, void* to, size_t whole, size_t first, size_t count) {
  mock::require(mock::isOnDevice(from, whole * sizeof(T)) && mock::isOnDevice(to, count * sizeof(T)),
                "a sum lies in device memory");
  const std::vector<char> all = gathered(own, from, whole * sizeof(T));
  for (size_t i = 0; i < count; ++i) {
    T total = 0;
    for (int rank = own->size - 1; rank >= 0; --rank)
      total += reinterpret_cast<const T*>(all.data())[rank * whole + first + i];
    static_cast<T*>(to)[i] = total;
  }
}

ncclResult_t addSum(ncclComm_t own, const void* from, void* to, size_t whole, size_t count, ncclDataType_t type,
                    ncclRedOp_t op, CUstream stream) {
  mock::require(isInGroup && op == ncclSum, "a reduction is a sum, in a group");
  const auto run = type == ncclFloat32   ? sum<float>
                   : type == ncclFloat64 ? sum<double>
                   : type == ncclInt32   ? sum<int32_t>
                                         : sum<int64_t>;
  streamOfGroup = stream;
  collectives.emplace_back([=] { run(own, from, to, whole, whole == count ? 0 : own->rank * count, count); });
  return ncclSuccess;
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
  mock::log(group.empty() ? "collective" : "exchange");
  mock::enqueue(streamOfGroup, [messages = std::exchange(group, {}), calls = std::exchange(collectives, {})] {
    exchange(messages);
    for (const auto& call : calls) call();
  });
  return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made, ncclConfig_t* /*config*/) {
  const std::vector<char> all = gathered(parent, &color, sizeof color);
  const auto* colors = reinterpret_cast<const int*>(all.data());
  const fs::path folder =
      parent->folder.string() + "-" + std::to_string(parent->splits++) + "-" + std::to_string(color);
  fs::create_directory(folder);
  return *made = new ncclComm{folder, key, static_cast<int>(std::count(colors, colors + parent->size, color))},
         ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t own, cudaStream_t stream) {
  return addSum(own, from, to, count, count, type, op, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t own, cudaStream_t stream) {
  return addSum(own, from, to, count * own->size, count, type, op, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t bytes, ncclDataType_t type, ncclComm_t own,
                           cudaStream_t stream) {
  mock::require(
      isInGroup && type == ncclUint8 && mock::isOnDevice(from, bytes) && mock::isOnDevice(to, bytes * own->size),
      "a gathering is of bytes in device memory, in a group");
  streamOfGroup = stream;
  collectives.emplace_back([=] { std::ranges::copy(gathered(own, from, bytes), static_cast<char*>(to)); });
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
