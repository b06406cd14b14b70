#pragma once

#include <functional>
#include <random>

#include "ir/builder.h"
#include "ir/text.h"

namespace onnxfit {

/// Reads the IR's text form. It takes any names, and needs types only on declared primitives.
Graph parseGraph(std::string_view text);

}  // namespace onnxfit

namespace onnxfit::test {

using Random = std::mt19937_64;

int64_t between(Random& random, int64_t low, int64_t high);
/// Floats from a normal distribution, small integers (some negative), or fair bools.
Tensor randomTensor(Random& random, const TensorType& type);
/// A random value for each Input and State.
NamedTensors randomLeaves(const Graph& graph, uint64_t seed = 0);

/// Each element is within `tolerance` times the largest finite magnitude of its tensor. Others must be equal.
void expectClose(const NamedTensors& actual, const NamedTensors& expected, double tolerance);

/// Runs every pass and the CPU's kernels. Returns outputs and updated States by name.
NamedTensors runOnCpu(const Graph& graph, const NamedTensors& leaves, int threads = 2);
/// Compares that with the oracle.
void expectCpuMatchesOracle(const Graph& graph, double tolerance = 2e-5, int threads = 3);

/// The pass turns `before` into `after`, and the oracle gives the same results for both.
void expectRewrite(const std::function<Graph(const Graph&)>& pass, std::string_view before, std::string_view after);

/// Runs `test` once with each instruction set that this processor has and that the kernels were built for.
void forEachInstructionSet(const std::function<void()>& test);

/// The message of the UserError that `work` throws, or "".
std::string rejectionOf(const std::function<void()>& work);

int countNodes(const Graph& graph, Op op);

/// Adds Inputs with names of their own, and outputs likewise.
class TestGraph {
 public:
  Value in(const Shape& shape, DType dtype = DType::F32) {
    return input(graph, "x" + std::to_string(inputs_++), {dtype, shape});
  }
  void out(Value value) { graph.outputs.push_back({"y" + std::to_string(graph.outputs.size()), value}); }

  Graph graph;

 private:
  int inputs_ = 0;
};

}  // namespace onnxfit::test
