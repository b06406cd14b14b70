#include "support.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>

#include "backends/cpu/backend.h"
#include "base/error.h"
#include "ir/rewrite.h"
#include "phases.h"
#include "reference/oracle.h"
#include "runtime/executable.h"

namespace onnxfit::test {

int64_t between(Random& random, int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random() % (high - low + 1));
}

Tensor randomTensor(Random& random, const TensorType& type) {
  Tensor tensor(type);
  std::normal_distribution<double> normal;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (isFloat(type.dtype)) {
      tensor.setReal(i, normal(random));
    } else {
      tensor.setInteger(i, type.dtype == DType::Bool ? between(random, 0, 1) : between(random, -2, 6));
    }
  }
  return tensor;
}

NamedTensors randomLeaves(const Graph& graph, uint64_t seed) {
  Random random(seed);
  NamedTensors leaves;
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::Input && node->op != Op::State) continue;
    leaves[node->attributes.text("name")] = randomTensor(random, node->types[0]);
  }
  return leaves;
}

void expectClose(const NamedTensors& actual, const NamedTensors& expected, double tolerance) {
  ASSERT_EQ(keysOf(actual), keysOf(expected));
  for (const auto& [name, wanted] : expected) {
    ASSERT_EQ(toString(actual.at(name).type()), toString(wanted.type())) << name;
    const std::vector<double> found = actual.at(name).reals();
    const std::vector<double> values = wanted.reals();
    double largest = 0;
    for (double value : values) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    const double allowed = isFloat(wanted.dtype()) ? tolerance * largest : 0;
    for (size_t i = 0; i < values.size(); ++i) {
      if (found[i] == values[i] || (std::isnan(found[i]) && std::isnan(values[i]))) continue;
      ASSERT_NEAR(found[i], values[i], allowed) << name << " " << toString(wanted.type()) << " at " << i;
    }
  }
}

NamedTensors runOnCpu(const Graph& graph, const NamedTensors& leaves, int threads) {
  const std::unique_ptr<Backend> backend = makeCpuBackend(threads);
  Workspace workspace(*backend);
  for (const Node* node : graph.nodes()) {
    if (node->op == Op::State) workspace.write(node->attributes.text("name"), leaves.at(node->attributes.text("name")));
  }
  Executable executable(optimiseStep(optimiseForward(withoutDeadNodes(graph), *backend), *backend), workspace);
  NamedTensors results = executable(leaves);
  for (const NamedValue& update : graph.updates) results[update.name] = workspace.read(update.name);
  return results;
}

void expectCpuMatchesOracle(const Graph& graph, double tolerance, int threads) {
  const NamedTensors leaves = randomLeaves(graph);
  const NamedTensors expected = reference::run(graph, leaves);
  forEachInstructionSet([&] { expectClose(runOnCpu(graph, leaves, threads), expected, tolerance); });
}

void expectRewrite(const std::function<Graph(const Graph&)>& pass, std::string_view before, std::string_view after) {
  const Graph original = parseGraph(before);
  const Graph result = pass(original);
  EXPECT_EQ(toText(result), toText(parseGraph(after)));
  const NamedTensors leaves = randomLeaves(original);
  expectClose(reference::run(result, leaves), reference::run(original, leaves), 1e-6);
}

void forEachInstructionSet(const std::function<void()>& test) {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    const int64_t target = targets & -targets;
    if ((target & (HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_STATIC_TARGET)) == 0) continue;
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

std::string rejectionOf(const std::function<void()>& work) {
  try {
    work();
  } catch (const UserError& error) {
    return error.what();
  }
  return "";
}

int countNodes(const Graph& graph, Op op) { return static_cast<int>(std::ranges::count(graph.nodes(), op, &Node::op)); }

}  // namespace onnxfit::test
