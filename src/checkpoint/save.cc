// How the replicas save one checkpoint together. Replica 0 makes the draft and publishes it.
#include <algorithm>
#include <filesystem>
#include <sstream>

#include "base/checksum.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/escape.h"
#include "checkpoint/folder.h"
#include "checkpoint/shard_file.h"

namespace onnxfit {
namespace {

void checkVisible(const std::string& path, const std::string& folder, int64_t viewer, int64_t maker) {
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored)) return;
  reject(
      "{}: rank {} cannot see what rank {} wrote there. The checkpoint folder must be shared between the machines: "
      "choose one on a network file system.",
      folder, viewer, maker);
}

/// The path of replica 0's draft, on this replica's machine.
std::string findDraft(const std::string& folder, const std::optional<Draft>& draft, Communicator& communicator) {
  std::string path = pathIn(folder, communicator.gatherText(draft ? draft->name() : "").front());
  checkVisible(path, folder, communicator.rank(), 0);
  return path;
}

uint64_t fingerprintOf(const CheckpointContents& contents) {
  auto fingerprint = static_cast<uint64_t>(contents.position.step);
  for (const auto& [name, type] : contents.tensors) fingerprint = checksum(asBytes(name + toString(type)), fingerprint);
  return fingerprint;
}

/// A line for each piece. Tensors go by number to keep it short, because every replica receives all the reports.
std::string reportOf(const CheckpointContents& contents, const std::map<std::string, Piece>& pieces) {
  std::string report;
  int64_t number = 0;
  for (const auto& [name, type] : contents.tensors) {
    if (const auto found = pieces.find(name); found != pieces.end()) {
      const Piece& piece = found->second;
      report += fmt::format("{} {} {} {}\n", number, piece.chunk.first, piece.chunk.count, piece.checksum);
    }
    ++number;
  }
  return report;
}

Manifest manifestOf(const CheckpointContents& contents, const std::vector<std::string>& reports) {
  Manifest manifest{contents};
  const std::vector<std::string> names = keysOf(contents.tensors);
  for (int64_t rank = 0; rank < std::ssize(reports); ++rank) {
    std::istringstream report(reports[rank]);
    Piece piece{shardFileName(rank)};
    for (size_t number = 0; report >> number >> piece.chunk.first >> piece.chunk.count >> piece.checksum;) {
      manifest.pieces[names.at(number)].push_back(piece);
    }
  }
  for (const auto& [name, type] : contents.tensors) {
    std::vector<Piece>& pieces = manifest.pieces[name];
    std::ranges::sort(pieces, {}, [](const Piece& piece) { return piece.chunk.first; });
    if (!coverOnce(pieces, type.size())) fail("the replicas' chunks do not cover \"{}\" once", percentEscaped(name));
  }
  return manifest;
}

void writeManifest(const std::string& path, const Manifest& manifest) {
  AtomicFile file(path);
  file.write(asBytes(formatManifest(manifest)));
  file.commit();
}

}  // namespace

void checkCheckpointFolderIsShared(const std::string& folder, Communicator& communicator) {
  std::optional<Draft> trial;
  communicator.together([&] {
    if (communicator.rank() == 0) trial.emplace(folder, 0);
    findDraft(folder, trial, communicator);
  });
}

void saveCheckpoint(const std::string& folder, const CheckpointContents& contents, Communicator& communicator,
                    const std::function<Chunk(const std::string& name)>& chunkOf,
                    const std::function<Tensor(const std::string& name)>& read) {
  // The draft outlives `together`, so that after a failure it is removed only once no replica writes to it.
  std::optional<Draft> draft;
  communicator.together([&] {
    communicator.checkIn(fingerprintOf(contents));
    if (communicator.rank() == 0) {
      clearInterruptedSaves(folder);  // First, since they may be what fills the disk.
      prepareCheckpointFolder(folder);
      draft.emplace(folder, contents.position.step);
    }
    const std::string path = findDraft(folder, draft, communicator);
    const auto pieces = writeShardFile(path, communicator.rank(), contents.tensors, chunkOf, read);
    const std::vector<std::string> reports = communicator.gatherText(reportOf(contents, pieces));
    if (draft) {
      for (int64_t rank = 0; rank < communicator.size(); ++rank) {
        if (!reports[rank].empty()) checkVisible(pathIn(path, shardFileName(rank)), folder, 0, rank);
      }
      writeManifest(pathIn(path, kManifestFile), manifestOf(contents, reports));
      draft->publish();
    }
  });
}

}  // namespace onnxfit
