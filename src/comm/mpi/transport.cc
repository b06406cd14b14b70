// The only file that includes MPI. It is built as a module of its own.
#include <mpi.h>
#if defined(__linux__)
#include <sys/uio.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <limits>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "base/error.h"
#include "comm/mpi_module.h"

namespace onnxfit {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// From this size on, a piece travels alone: contiguous memory can be read straight from the sender, whereas MPI packs
/// a scattered message through a buffer, and only while the sender polls.
constexpr int64_t kSmallestLonePiece = 32 << 10;
/// Keeps counts within an int, and lets a long message show that it is still moving.
constexpr int64_t kLargestParcel = 4 << 20;

/// Open MPI reads from other processes with this call. Where a container forbids it, that prints a line for every
/// message before falling back.
void avoidForbiddenCrossMemoryReads() {
#if defined(__linux__)
  char byte = 0;
  const iovec place = {&byte, 1};
  if (process_vm_readv(getpid(), &place, 1, &place, 1, 0) == 1) return;
  setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none", /*replace=*/0);
#endif
}

bool isFinalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    if (isFinalized()) fail("MPI has already been finalised in this process");
    int initialized = 0;
    check(MPI_Initialized(&initialized));
    ownsMpi_ = initialized == 0;
    int provided = 0;
    if (ownsMpi_) avoidForbiddenCrossMemoryReads();
    check(ownsMpi_ ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided) : MPI_Query_thread(&provided));
    // If the host program owns MPI, its own calls do not take our lock, so MPI itself must be thread-safe.
    isThreadSafe_ = provided >= (ownsMpi_ ? MPI_THREAD_SERIALIZED : MPI_THREAD_MULTIPLE);
    // A communicator of our own keeps our tags and our handling of errors apart from a host program's.
    check(MPI_Comm_dup(MPI_COMM_WORLD, &world_));
    check(MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN));
    check(MPI_Comm_dup(world_, &parentOfGroups_));
    check(MPI_Comm_rank(world_, &rank_));
    check(MPI_Comm_size(world_, &size_));
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;

  /// Finalising waits for every rank. After an error some may never come, and the launcher ends the job instead.
  ~MpiTransport() override {
    if (!error_.empty() || isFinalized()) return;
    for (auto& [key, group] : groups_) MPI_Comm_free(&group);
    MPI_Comm_free(&parentOfGroups_);
    MPI_Comm_free(&world_);
    if (ownsMpi_) MPI_Finalize();
  }

  int64_t rank() const override { return rank_; }
  int64_t size() const override { return size_; }
  MPI_Comm world() const { return world_; }

  std::unique_ptr<Message> open(Direction direction, int64_t peer, std::span<const int64_t> pieceBytes) override;
  std::unique_ptr<LibraryCollective> openCollective(const Collective& collective, DType dtype, int64_t count) override;

  /// The communicator of this rank's group. Only its members take part in making it.
  MPI_Comm groupOf(const Grouping& grouping) {
    if (grouping.size == size_) return world_;
    const auto [place, isNew] = groups_.try_emplace(grouping, MPI_COMM_NULL);
    if (!isNew) return place->second;
    std::vector<int> ranks(grouping.size);
    for (int member = 0; member < grouping.size; ++member)
      ranks[member] = static_cast<int>(grouping.peerOf(rank_, member));
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group own = MPI_GROUP_NULL;
    check(MPI_Comm_group(parentOfGroups_, &all));  // MPICH 4.0 crashes on the equal group of another communicator.
    check(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &own));
    // Open MPI sends this call's messages on the parent, where no other message of ours may have their tag.
    check(MPI_Comm_create_group(parentOfGroups_, own, 0, &place->second));
    check(MPI_Comm_set_errhandler(place->second, MPI_ERRORS_RETURN));
    check(MPI_Group_free(&own));
    check(MPI_Group_free(&all));
    return place->second;
  }

  /// MPI progresses only while it is polled, so a waiter keeps its core until nothing has moved for a while.
  void pause() override {
    if (Clock::now() - lastMovement_.load() < 2ms) return std::this_thread::yield();
    std::this_thread::sleep_for(50us);
  }
  void noteMovement() { lastMovement_ = Clock::now(); }

  bool isThreadSafe() const override { return isThreadSafe_; }
  /// Serialises the threads' calls of MPI.
  std::unique_lock<std::mutex> takeTurn() { return std::unique_lock(mutex_); }

  void abandon(const std::string& reason) override {
    const auto turn = takeTurn();
    if (error_.empty()) error_ = reason;
  }

  /// Once the transport is broken, MPI must not be called: it could move messages whose memory has been freed.
  void requireUnbroken() const {
    if (!error_.empty()) fail("{}", error_);
  }

  /// One error breaks the transport for good, since the ranks no longer agree on which messages are under way.
  void check(int status) {
    if (status != MPI_SUCCESS && error_.empty()) {
      std::array<char, MPI_MAX_ERROR_STRING> text{};
      int length = 0;
      MPI_Error_string(status, text.data(), &length);
      error_ = fmt::format("rank {} has lost touch with the others: {}", rank_, text.data());
    }
    requireUnbroken();
  }

  int64_t countRanksOnThisMachine() {
    MPI_Comm machine = MPI_COMM_NULL;
    int ranks = 0;
    check(MPI_Comm_split_type(world_, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
    check(MPI_Comm_size(machine, &ranks));
    check(MPI_Comm_free(&machine));
    return ranks;
  }

 private:
  bool ownsMpi_ = false;
  bool isThreadSafe_ = false;
  std::mutex mutex_;
  MPI_Comm world_ = MPI_COMM_NULL;
  MPI_Comm parentOfGroups_ = MPI_COMM_NULL;
  std::map<Grouping, MPI_Comm> groups_;
  int rank_ = 0;
  int size_ = 1;
  std::atomic<Clock::time_point> lastMovement_;
  std::string error_;
};

/// What one call of MPI moves: a stretch of one piece, or several small pieces whole.
struct Parcel {
  std::vector<size_t> pieces;
  std::vector<int> lengths;
  int64_t offset = 0;
  /// For several pieces: the addresses that `type` describes. They are the same at every step.
  std::vector<MPI_Aint> addresses;
  MPI_Datatype type = MPI_DATATYPE_NULL;
};

/// Depends on the sizes alone, so both ends make the same parcels, and MPI keeps those of one tag in order.
std::vector<Parcel> divideIntoParcels(std::span<const int64_t> pieceBytes) {
  std::vector<Parcel> bundles;
  std::vector<Parcel> stretches;
  int64_t roomInBundle = 0;
  for (size_t piece = 0; piece < pieceBytes.size(); ++piece) {
    const int64_t bytes = pieceBytes[piece];
    if (bytes >= kSmallestLonePiece) {
      for (int64_t offset = 0; offset < bytes; offset += kLargestParcel) {
        stretches.push_back({{piece}, {static_cast<int>(std::min(kLargestParcel, bytes - offset))}, offset});
      }
      continue;
    }
    if (bytes > roomInBundle) {
      bundles.emplace_back();
      roomInBundle = kLargestParcel;
    }
    roomInBundle -= bytes;
    bundles.back().pieces.push_back(piece);
    bundles.back().lengths.push_back(static_cast<int>(bytes));
    bundles.back().addresses.push_back(0);
  }
  bundles.insert(bundles.end(), stretches.begin(), stretches.end());
  return bundles;
}

class MpiMessage final : public Message {
 public:
  MpiMessage(MpiTransport& transport, Direction direction, int peer, std::span<const int64_t> pieceBytes)
      : transport_(transport),
        direction_(direction),
        peer_(peer),
        parcels_(divideIntoParcels(pieceBytes)),
        requests_(parcels_.size(), MPI_REQUEST_NULL),
        finished_(parcels_.size()) {}
  MpiMessage(const MpiMessage&) = delete;
  MpiMessage& operator=(const MpiMessage&) = delete;

  ~MpiMessage() override {
    const auto turn = transport_.takeTurn();
    for (Parcel& parcel : parcels_) {
      if (parcel.type != MPI_DATATYPE_NULL && !isFinalized()) MPI_Type_free(&parcel.type);
    }
  }

  void post(uint64_t tag, std::byte* const* pieces) override {
    const auto turn = transport_.takeTurn();
    transport_.requireUnbroken();
    // Every MPI has tags of at least 15 bits. A tag repeats only after 8192 transfers with the same peer.
    const auto shortTag = static_cast<int>(tag & 0x7fff);
    for (size_t i = 0; i < parcels_.size(); ++i) {
      const auto [address, count, type] = locate(parcels_[i], pieces);
      transport_.check(direction_ == Direction::Send
                           ? MPI_Isend(address, count, type, peer_, shortTag, transport_.world(), &requests_[i])
                           : MPI_Irecv(address, count, type, peer_, shortTag, transport_.world(), &requests_[i]));
    }
    pending_ = std::ssize(parcels_);
    transport_.noteMovement();
  }

  bool isDone() override {
    if (pending_ == 0) return true;
    const auto turn = transport_.takeTurn();
    transport_.requireUnbroken();
    int count = 0;
    transport_.check(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, finished_.data(),
                                  MPI_STATUSES_IGNORE));
    if (count > 0) transport_.noteMovement();
    pending_ -= count;
    return pending_ == 0;
  }

 private:
  struct Buffer {
    void* address;
    int count;
    MPI_Datatype type;
  };

  Buffer locate(Parcel& parcel, std::byte* const* pieces) {
    if (parcel.pieces.size() == 1) return {pieces[parcel.pieces[0]] + parcel.offset, parcel.lengths[0], MPI_BYTE};
    bool hasMoved = false;
    for (size_t i = 0; i < parcel.pieces.size(); ++i) {
      const MPI_Aint before = parcel.addresses[i];
      transport_.check(MPI_Get_address(pieces[parcel.pieces[i]], &parcel.addresses[i]));
      hasMoved |= parcel.addresses[i] != before;
    }
    if (hasMoved) {
      if (parcel.type != MPI_DATATYPE_NULL) transport_.check(MPI_Type_free(&parcel.type));
      transport_.check(MPI_Type_create_hindexed(static_cast<int>(parcel.pieces.size()), parcel.lengths.data(),
                                                parcel.addresses.data(), MPI_BYTE, &parcel.type));
      transport_.check(MPI_Type_commit(&parcel.type));
    }
    return {MPI_BOTTOM, 1, parcel.type};
  }

  MpiTransport& transport_;
  Direction direction_;
  int peer_;
  std::vector<Parcel> parcels_;
  std::vector<MPI_Request> requests_;
  std::vector<int> finished_;  ///< A buffer for MPI's answer.
  int64_t pending_ = 0;
};

class MpiCollective final : public LibraryCollective {
 public:
  MpiCollective(MpiTransport& transport, const Collective& collective, MPI_Datatype type, int count)
      : transport_(transport), collective_(collective), type_(type), count_(count) {}

  void connect() override {
    const auto turn = transport_.takeTurn();
    transport_.requireUnbroken();
    group_ = transport_.groupOf(collective_.grouping);
  }

  void post(std::byte* buffer) override {
    const auto turn = transport_.takeTurn();
    transport_.requireUnbroken();
    transport_.check(begin(buffer));
  }

  bool isDone() override {
    const auto turn = transport_.takeTurn();
    transport_.requireUnbroken();
    int isDone = 0;
    transport_.check(MPI_Test(&request_, &isDone, MPI_STATUS_IGNORE));
    transport_.noteMovement();  // Its rounds cannot be seen, and each needs polling.
    return isDone != 0;
  }

 private:
  int begin(std::byte* buffer) {
    switch (collective_.op) {
      case Op::AllReduce: return MPI_Iallreduce(MPI_IN_PLACE, buffer, count_, type_, MPI_SUM, group_, &request_);
      case Op::ReduceScatter:
        return MPI_Ireduce_scatter_block(MPI_IN_PLACE, buffer, count_, type_, MPI_SUM, group_, &request_);
      default: return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, buffer, count_, type_, group_, &request_);
    }
  }

  MpiTransport& transport_;
  Collective collective_;
  MPI_Datatype type_;
  int count_;
  MPI_Comm group_ = MPI_COMM_NULL;
  MPI_Request request_ = MPI_REQUEST_NULL;
};

MPI_Datatype datatypeOf(DType dtype) {
  if (dtype == DType::F32 || dtype == DType::F64) return dtype == DType::F32 ? MPI_FLOAT : MPI_DOUBLE;
  switch (byteSize(dtype)) {
    case 1: return MPI_INT8_T;
    case 2: return MPI_INT16_T;
    case 4: return MPI_INT32_T;
    default: return MPI_INT64_T;
  }
}

std::unique_ptr<LibraryCollective> MpiTransport::openCollective(const Collective& collective, DType dtype,
                                                                int64_t count) {
  // MPI counts the whole buffer's elements in an int.
  if (count > std::numeric_limits<int>::max() / (collective.op == Op::AllReduce ? 1 : collective.grouping.size))
    return nullptr;
  return std::make_unique<MpiCollective>(*this, collective, datatypeOf(dtype), static_cast<int>(count));
}

std::unique_ptr<Message> MpiTransport::open(Direction direction, int64_t peer, std::span<const int64_t> pieceBytes) {
  return std::make_unique<MpiMessage>(*this, direction, static_cast<int>(peer), pieceBytes);
}

}  // namespace
}  // namespace onnxfit

void onnxfitJoinMpiJob3(onnxfit::Job& job) {
  auto transport = std::make_unique<onnxfit::MpiTransport>();
  job.ranksOnThisMachine = transport->countRanksOnThisMachine();
  job.transport = std::move(transport);
}
