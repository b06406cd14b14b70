#include "engine/delivery.h"

#include <cstdlib>
#include <filesystem>

#include "base/notice.h"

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
    if (!path->empty()) *path = folder / fs::path(*path).filename();
  }
  if (options.adapter_out == options.out) options.adapter_out += ".adapter";
  try {
    write(options);
    return listOutputs(options);
  } catch (const Error&) {
    // An adapter, which goes first, has all that was trained.
    std::error_code ignored;
    if (fs::exists(options.adapter_out, ignored)) return options.adapter_out;
    fs::remove_all(folder, ignored);
    return "";
  }
}

/// A sentence on where the weights are. None if they are nowhere.
std::string keepWeights(const RunEnd& end, const TrainOptions& options, const OutputWriter& write) {
  if (!end.checkpoint.empty()) {
    return formatMessage("The weights of step {} are in the checkpoint {}. Add --resume to go on from there.", end.step,
                         end.checkpoint);
  }
  for (const fs::path& refuge : refugesFor(mainOutputOf(options))) {
    const std::string paths = writeInto(refuge, end.step, options, write);
    if (!paths.empty()) return fmt::format("The weights of step {} are kept in {}", end.step, paths);
  }
  return "";
}

std::string withWhereabouts(std::string_view problem, const std::string& whereabouts) {
  return fmt::format("{}{} {}", problem, problem.ends_with('.') ? "" : ".",
                     whereabouts.empty() ? "The weights could not be written to any other folder." : whereabouts);
}

}  // namespace

const std::string& mainOutputOf(const TrainOptions& options) {
  return options.out.empty() ? options.adapter_out : options.out;
}

void deliver(const RunEnd& end, const TrainOptions& options, const OutputWriter& write, const Observer& observer) {
  if (!end.isComplete) {
    const std::string whereabouts = keepWeights(end, options, write);
    const std::string message = withWhereabouts(end.failure.empty() ? "Interrupted" : end.failure, whereabouts);
    if (!end.failure.empty() || whereabouts.empty()) throw Error(message);
    return notify(observer, "{}", message);
  }
  try {
    write(options);
  } catch (const UserError& error) {
    throw UserError(withWhereabouts(error.what(), keepWeights(end, options, write)));
  } catch (const Error& error) {
    throw Error(withWhereabouts(error.what(), keepWeights(end, options, write)));
  }
  if (!end.failure.empty())
    throw Error(withWhereabouts(end.failure, "The run is complete, and wrote " + listOutputs(options)));
}

}  // namespace onnxfit
