#include <cstdio>
#include <functional>

#include "arguments.h"
#include "base/printable.h"
#include "progress.h"
#include "reports.h"
#include "signals.h"

namespace onnxfit::cli {
namespace {

enum ExitStatus { kSuccess = 0, kFailure = 1, kUserFault = 2 };

/// Each runs a command and returns what goes to standard output.
struct Dispatcher {
  bool json;
  Observer observer;
  bool& wasInterrupted;

  std::string operator()(const TextRequest& request) const { return request.text; }
  std::string operator()(const EvalOptions& options) const { return report(evaluate(options, observer), json); }
  std::string operator()(const PlanRequest& request) const { return report(plan(request.options, observer), json); }
  std::string operator()(const InspectOptions& options) const { return report(inspect(options), json); }

  std::string operator()(const RunOptions& options) const {
    run(options, observer);
    if (rank() == 0) observer.notice("Wrote " + options.out);
    return "";
  }

  std::string operator()(const MergeOptions& options) const {
    merge(options, observer);
    if (rank() == 0) observer.notice("Wrote " + options.out);
    return "";
  }

  std::string operator()(const TrainOptions& options) const {
    const TrainResult result = train(options, observer);
    wasInterrupted = result.interrupted;
    if (wasInterrupted) return "";
    for (const std::string& path : {options.adapter_out, options.out}) {
      if (rank() == 0 && !path.empty()) observer.notice("Wrote " + path);
    }
    return result.profile + (result.evaluation ? report(*result.evaluation, /*json=*/false) : "");
  }
};

/// Returns the exit status.
int execute(const Command& command) {
  Progress progress;
  const Observer observer{.notice = std::bind_front(&Progress::notice, &progress),
                          .step = std::bind_front(&Progress::step, &progress),
                          .stop = isAskedToStop,
                          .stall = exitAtOnce};
  bool wasInterrupted = false;
  const std::string output = std::visit(Dispatcher{command.json, observer, wasInterrupted}, command.options);
  if (wasInterrupted) return statusAfterStopping();
  if (rank() != 0) return kSuccess;
  if (std::fwrite(output.data(), 1, output.size(), stdout) != output.size() || std::fflush(stdout) != 0) {
    throw Error("cannot write to standard output");
  }
  return kSuccess;
}

ExitStatus complain(const char* message, ExitStatus status) {
  if (rank() == 0) static_cast<void>(std::fprintf(stderr, "error: %s\n", printable(message).c_str()));
  return status;
}

}  // namespace
}  // namespace onnxfit::cli

int main(int argc, char** argv) {
  using namespace onnxfit::cli;
  surviveFileSizeLimit();
  try {
    int status = kSuccess;
    onnxfit::together([&] { status = execute(parseArguments(argc, argv)); });
    return status;
  } catch (const onnxfit::UserError& error) {
    return complain(error.what(), kUserFault);
  } catch (const std::bad_alloc&) {
    return complain("out of memory. Try a smaller --batch-size, or --accumulate.", kFailure);
  } catch (const std::exception& error) {
    return complain(error.what(), kFailure);
  }
}
