#include "engine/delivery.h"

#include <cstdlib>
#include <filesystem>

#include "base/notice.h"
#include "checkpoint/autosave.h"
#include "checkpoint/peft.h"

namespace onnxfit {
namespace {

namespace fs = std::filesystem;

std::string listOutputs(const TrainOptions& options) {
  const bool hasBoth = !options.out.empty() && !options.adapter_out.empty();
  return hasBoth ? options.out + " and " + options.adapter_out : mainOutputOf(options);
}

/// Beside the output, and then where there may be another disk.
std::vector<fs::path> refugesFor(const fs::path& output) {
  std::vector<fs::path> folders = {output.parent_path()};
  if (const char* temporary = std::getenv("TMPDIR")) folders.emplace_back(temporary);
  folders.insert(folders.end(), {"/var/tmp", "/tmp", "/dev/shm"});
  return folders;
}

/// Writes the outputs into a new folder, so as to replace nothing, and returns their paths. None if that fails.
std::string writeInto(const fs::path& refuge, int64_t step, TrainOptions options, const OutputWriter& write) {
  std::string folder = refuge / fmt::format("onnxfit-step-{}-XXXXXX", step);
  if (mkdtemp(folder.data()) == nullptr) return "";
  for (std::string* path : {&options.out, &options.adapter_out}) {
    if (!path->empty()) *path = folder / (PeftAdapter::isFolder(*path) ? "adapter/" : fs::path(*path).filename());
  }
  if (options.adapter_out == options.out) options.adapter_out += ".adapter";
  try {
    write(options);
    return listOutputs(options);
  } catch (const std::exception&) {
    // An adapter, which goes first, has all that was trained.
    std::error_code ignored;
    if (fs::exists(adapterFileOf(options.adapter_out), ignored)) return options.adapter_out;
    fs::remove_all(folder, ignored);
    return "";
  }
}

std::string describeCheckpoint(const RunEnd& end) {
  if (!end.checkpoint) return "";
  return formatMessage("The weights of step {} are in the checkpoint {}. Add --resume to go on from there.",
                       end.checkpoint->step, end.checkpoint->path);
}

/// A sentence on the new folder that has the weights. None if there could be no such folder.
std::string rescue(int64_t step, const TrainOptions& options, const OutputWriter& write) {
  for (const fs::path& refuge : refugesFor(mainOutputOf(options))) {
    const std::string paths = writeInto(refuge, step, options, write);
    if (!paths.empty()) return fmt::format("The weights of step {} are kept in {}", step, paths);
  }
  return "";
}

std::string joinSentences(const std::string& first, const std::string& second) {
  if (first.empty() || second.empty()) return first + second;
  return fmt::format("{}{} {}", first, first.ends_with('.') || first.ends_with('?') ? "" : ".", second);
}

/// Keeps the fault's type, and so the exit status. Only our own errors have a message that can be added to.
[[noreturn]] void rethrowWith(const std::exception_ptr& fault, const std::string& whereabouts,
                              const Observer& observer) {
  try {
    std::rethrow_exception(fault);
  } catch (const UserError& error) {
    throw UserError(joinSentences(error.what(), whereabouts));
  } catch (const Error& error) {
    throw Error(joinSentences(error.what(), whereabouts));
  } catch (...) {
    if (!whereabouts.empty()) warn(observer, "{}", whereabouts);
    throw;
  }
}

}  // namespace

std::string mainOutputOf(const TrainOptions& options) {
  const std::string& adapter = options.adapter_out;
  return options.out.empty() ? adapter.substr(0, adapter.find_last_not_of('/') + 1) : options.out;
}

void deliver(const RunEnd& end, const TrainOptions& options, const OutputWriter& write, const Observer& observer) {
  std::exception_ptr fault = end.fault;
  try {
    if (end.isComplete) write(options);
  } catch (const std::exception&) {
    fault = std::current_exception();
  }
  if (end.isComplete && !fault) {
    if (!end.autosaveFolder.empty()) removeAutosaveFolder(end.autosaveFolder);
    if (end.failure.empty()) return;
    throw Error(joinSentences(end.failure, "The run is complete, and wrote " + listOutputs(options)));
  }

  const std::string rescued = end.isSaved() ? "" : rescue(end.step, options, write);
  const bool isLost = !end.isSaved() && rescued.empty();
  const std::string whereabouts = joinSentences(
      describeCheckpoint(end), isLost ? "The weights could not be written to any other folder." : rescued);
  if (fault) rethrowWith(fault, whereabouts, observer);
  const std::string message = joinSentences(end.failure.empty() ? "Interrupted" : end.failure, whereabouts);
  if (isLost || !end.failure.empty()) throw Error(message);
  warn(observer, "{}", message);
}

void throwIfFailed(const RunEnd& end, const Observer& observer) {
  if (end.fault) rethrowWith(end.fault, describeCheckpoint(end), observer);
  if (!end.failure.empty()) throw Error(joinSentences(end.failure, describeCheckpoint(end)));
}

}  // namespace onnxfit
