#pragma once

#include <map>

#include "backends/cuda/device.h"

namespace onnxfit::cuda {

/// The libraries' plans, each made once. Null stands for a problem that the library cannot do.
class LibraryPlans {
 public:
  explicit LibraryPlans(Device& device) : device_(device) {}

  LibraryCall* plan(const Product& product) { return find(products_, product); }
  LibraryCall* plan(const OperationGraph& graph) { return find(graphs_, graph); }

 private:
  template <class Problem>
  using Plans = std::map<Problem, std::unique_ptr<LibraryCall>>;

  template <class Problem>
  LibraryCall* find(Plans<Problem>& plans, const Problem& problem) {
    if (!plans.contains(problem)) plans.emplace(problem, device_.plan(problem));
    return plans.at(problem).get();
  }

  Device& device_;
  Plans<Product> products_;
  Plans<OperationGraph> graphs_;
};

}  // namespace onnxfit::cuda
