// From a plan to the graphs that one rank's back end runs.
#pragma once

#include <algorithm>
#include <list>

#include "compile/forward_graph.h"
#include "compile/passes.h"
#include "runtime/workspace.h"

namespace onnxfit {

std::unique_ptr<Backend> makeBackend(const TrainOptions& options, int threads);

/// With a GraphSpec, all that a compiled graph depends on. It has a part for each micro-batch that one run takes.
struct VariantPart {
  std::shared_ptr<ForwardGraph> forward;
  RowLayout rows;

  bool operator==(const VariantPart&) const = default;
};
using Variant = std::vector<VariantPart>;

class Compiler {
 public:
  /// `greatest` gives the greatest of the ranks' numbers. Replicas that run graphs of their own need it to agree on
  /// rows.
  Compiler(int64_t rank, const Backend& backend, int threads,
           std::function<int64_t(int64_t)> greatest = std::identity());

  /// Finds the rows that count in a batch, and adds their lists to its arrays.
  Variant prepare(const StepPlan& plan, const GraphSpec& spec, Batch& batch);
  /// `instead`, if given, completes the forward graph in place of the spec's own backward pass.
  Graph compile(const StepPlan& plan, const GraphSpec& spec, const Batch& batch, const Variant& variant,
                const std::function<void(Graph&)>& instead = {}) const;

  /// Imports on first use. Plans that do not compile alike need a `forget` between them.
  std::shared_ptr<ForwardGraph> forwardGraph(const StepPlan& plan, const GraphSpec& spec, const Batch& batch);
  void forget() { known_.clear(); }

 private:
  Routine compileForHost(const Graph& graph);

  int64_t rank_;
  const Backend& backend_;
  std::function<int64_t(int64_t)> greatest_;
  std::unique_ptr<Backend> host_;  // A census's results decide what the device runs, so it is taken here.
  Workspace workspace_;
  std::list<std::shared_ptr<ForwardGraph>> known_;  // Most recently used first.
};

/// Bounds the memory of a run whose batches keep needing new graphs.
inline constexpr int64_t kMostGraphsOfKind = 64;

/// For a list with the most recently used first: drops the last of the first one's kind, if there are too many.
template <class Entry, class IsAlike>
void dropOldest(std::list<Entry>& entries, const IsAlike& isAlike) {
  const auto isOfKind = [&](const Entry& entry) { return isAlike(entry, entries.front()); };
  if (std::ranges::count_if(entries, isOfKind) > kMostGraphsOfKind)
    entries.erase(std::prev(std::find_if(entries.rbegin(), entries.rend(), isOfKind).base()));
}

}  // namespace onnxfit
