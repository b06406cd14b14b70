#include "checkpoint/folder.h"

#include <charconv>
#include <filesystem>
#include <random>

#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace onnxfit {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";
constexpr std::string_view kDraftSuffix = ".partial";
/// Marks a checkpoint that is being replaced by another of the same step. It stays valid until the new one exists.
constexpr std::string_view kReplacedSuffix = ".replaced";
constexpr std::string_view kDamagedSuffix = ".damaged";

std::string stepName(int64_t step, std::string_view suffix = "") {
  return fmt::format("{}{:08}{}", kStepPrefix, step, suffix);
}

std::string uniqueName(int64_t step, std::string_view suffix) {
  std::random_device random;
  return stepName(step, fmt::format(".{:08x}{:08x}{}", random(), random(), suffix));
}

/// A name that begins with a step's name.
struct Entry {
  int64_t step;
  std::string suffix;
};

std::vector<Entry> entriesIn(const std::string& folder) {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with(kStepPrefix)) continue;
    int64_t step = -1;
    const std::string suffix = std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step).ptr;
    if (step >= 0 && name == stepName(step, suffix)) entries.push_back({step, suffix});
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    reject("cannot look for checkpoints in {}: {}. Give a folder that you may read.", folder, error.message());
  }
  return entries;
}

bool isTaken(const std::string& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

void move(const std::string& from, const std::string& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) fail("cannot rename {} to {}: {}", from, to, error.message());
}

/// A draft that cannot be removed does no harm, and the next save tries again.
void removeDraft(const std::string& path) {
  std::error_code error;
  // After a failure the other replicas remove their own unfinished files, which can trip a walk over the folder.
  for (int attempt = 0; attempt < 8; ++attempt) {
    fs::remove_all(path, error);
    if (!isTaken(path)) return;
  }
}

/// A half-removed checkpoint must not have a name that readers know.
void discard(const std::string& folder, const SavedStep& saved) {
  const std::string discarded = pathIn(folder, uniqueName(saved.step, kDraftSuffix));
  move(saved.path, discarded);
  removeDraft(discarded);
}

/// Puts a replaced checkpoint back if its successor never came, and otherwise removes it.
void settleReplacement(const std::string& folder, int64_t step) {
  const std::string replaced = pathIn(folder, stepName(step, kReplacedSuffix));
  const std::string published = pathOfStep(folder, step);
  if (!isTaken(published)) return move(replaced, published);
  discard(folder, {step, replaced});
}

[[noreturn]] void rejectUnwritable(const std::string& folder, const std::error_code& error) {
  reject("cannot save checkpoints in \"{}\": {}. Choose a folder that you may write to.", folder, error.message());
}

}  // namespace

std::vector<SavedStep> savedStepsIn(const std::string& folder) {
  std::map<int64_t, std::string, std::greater<>> paths;
  for (const auto& [step, suffix] : entriesIn(folder)) {
    if (suffix.empty() || (suffix == kReplacedSuffix && !paths.contains(step))) {
      paths[step] = pathIn(folder, stepName(step, suffix));
    }
  }
  std::vector<SavedStep> steps;
  for (const auto& [step, path] : paths) steps.push_back({step, path});
  return steps;
}

void clearInterruptedSaves(const std::string& folder) {
  for (const auto& [step, suffix] : entriesIn(folder)) {
    if (suffix.ends_with(kDraftSuffix)) removeDraft(pathIn(folder, stepName(step, suffix)));
    if (suffix == kReplacedSuffix) settleReplacement(folder, step);
  }
}

void keepNewest(const std::string& folder, int64_t count) {
  const std::vector<SavedStep> saved = savedStepsIn(folder);
  for (int64_t i = count; i < std::ssize(saved); ++i) discard(folder, saved[i]);
}

std::string setAside(const std::string& folder, const SavedStep& damaged) {
  std::string path = pathIn(folder, uniqueName(damaged.step, kDamagedSuffix));
  move(damaged.path, path);
  return path;
}

void prepareCheckpointFolder(const std::string& folder) {
  std::error_code error;
  std::vector<fs::path> missing;
  for (fs::path path = fs::absolute(folder, error); path.has_relative_path() && !isTaken(path);
       path = path.parent_path()) {
    missing.push_back(path);
  }
  fs::create_directories(folder, error);
  if (error) rejectUnwritable(folder, error);
  for (const fs::path& made : missing) syncFolder(made.parent_path());
  const Draft trial(folder, 0);
}

Draft::Draft(std::string folder, int64_t step)
    : folder_(std::move(folder)), step_(step), name_(uniqueName(step, kDraftSuffix)) {
  std::error_code error;
  fs::create_directory(pathIn(folder_, name_), error);
  if (error) rejectUnwritable(folder_, error);
}

Draft::~Draft() { removeDraft(pathIn(folder_, name_)); }

void Draft::publish() {
  const std::string draft = pathIn(folder_, name_);
  const std::string published = pathOfStep(folder_, step_);
  syncFolder(draft);
  // No rename replaces a folder that has files, and network file systems cannot exchange two.
  const bool replaces = isTaken(published);
  if (replaces) move(published, pathIn(folder_, stepName(step_, kReplacedSuffix)));
  move(draft, published);
  syncFolder(folder_);
  if (replaces) settleReplacement(folder_, step_);
}

std::string pathIn(const std::string& folder, std::string_view name) { return fs::path(folder) / name; }
std::string pathOfStep(const std::string& folder, int64_t step) { return pathIn(folder, stepName(step)); }

std::shared_ptr<const MappedFile> mapCheckpointFile(const std::string& path) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(path, ignored);
  if (status.type() == fs::file_type::not_found) rejectDamagedFile(path, "the file is missing");
  if (fs::is_symlink(status)) reject("{}: a checkpoint's files must not be links. Copy it with cp -rL.", path);
  if (fs::is_other(status) || fs::is_directory(status)) rejectDamagedFile(path, "this is not a file");
  if (fs::file_size(path, ignored) == 0) rejectDamagedFile(path, "the file is empty");
  return MappedFile::open(path);
}

void rejectDamagedFile(const std::string& path, std::string_view problem) {
  throw DamagedCheckpoint(fmt::format("{}: the checkpoint is damaged: {}", path, problem),
                          fmt::format("Restore the file from a copy, or remove {} to do without it.",
                                      fs::path(path).parent_path().string()));
}

}  // namespace onnxfit
