#include "engine/trace.h"

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "compile/kernel_cost.h"
#include "ir/collective.h"

namespace onnxfit {
namespace {

using Json = nlohmann::json;

void append(std::string& events, Json event) {
  event["pid"] = event["tid"] = 1;
  // Names in an ONNX file are any bytes, while JSON holds only UTF-8.
  events += (events.empty() ? "" : ",\n") + event.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json span(const std::string& name, const char* category, double start, double end) {
  return {{"name", name}, {"cat", category}, {"ph", "X"}, {"ts", start}, {"dur", end - start}};
}

}  // namespace

double Trace::microsecondsAt(Clock::time_point time) const {
  return std::chrono::duration<double, std::micro>(time - origin_).count();
}

void Trace::addRun(const Executable& executable) {
  using Kind = Program::Step::Kind;
  std::map<const Node*, int64_t> inFlight;
  for (const auto& [step, begun, ended] : executable.lastRun()) {
    const Node& node = *step.node;
    const std::string name = kernelName(node);
    const double start = microsecondsAt(begun);
    const double end = microsecondsAt(ended);
    if (step.kind == Kind::Kernel) {
      Json event = span(name, "kernel", start, end);
      event["args"] = {{"node", node.origin},
                       {"shapes", kernelShapes(node)},
                       {"operations", operationsOf(node)},
                       {"bytes", bytesMovedBy(node)}};
      append(events_, std::move(event));
      continue;
    }
    // Collectives overlap the kernels and each other, which only asynchronous events may.
    const bool starts = step.kind == Kind::Start;
    if (starts) inFlight[&node] = ++collectives_;
    append(events_, span((starts ? "start " : "wait for ") + name, "communication", start, end));
    append(events_, {{"name", name},
                     {"cat", "collective"},
                     {"ph", starts ? "b" : "e"},
                     {"id", inFlight.at(&node)},
                     {"ts", starts ? start : end},
                     {"args", {{"node", node.origin}, {"bytes", wholeBytes(node)}}}});
  }
}

void Trace::addStep(int64_t step, Clock::time_point start) {
  append(events_, span("step " + std::to_string(step), "step", microsecondsAt(start), microsecondsAt(Clock::now())));
  ++steps_;
}

void Trace::write(const std::string& path) const {
  AtomicFile file(path);
  file.write(asBytes("{\"traceEvents\": [\n" + events_ + "\n]}\n"));
  file.commit();
}

}  // namespace onnxfit
