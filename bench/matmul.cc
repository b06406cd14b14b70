// Compares our matmul kernel with oneDNN's two, interleaved, on the products of a MiniLM and a GPT-2 step.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <oneapi/dnnl/dnnl.hpp>

#include "backends/cpu/backend.h"
#include "ir/builder.h"
#include "runtime/executable.h"
#include "timing.h"

namespace onnxfit::bench {
namespace {

struct Product {
  int64_t m;
  int64_t n;
  int64_t k;
  bool transposesA;
  bool transposesB;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void compare(const Product& product) {
  const auto [m, n, k, transposesA, transposesB] = product;
  Graph graph;
  const auto operand = [&](const char* name, int64_t rows, int64_t columns, bool transposed) {
    return transposed ? transposeMatrix(state(graph, name, {DType::F32, {columns, rows}}))
                      : state(graph, name, {DType::F32, {rows, columns}});
  };
  const Values operands = {operand("a", m, k, transposesA), operand("b", k, n, transposesB)};
  graph.updates.push_back({"c", apply(Op::MatMul, operands)});
  const std::unique_ptr<Backend> backend = makeCpuBackend(0);
  Workspace workspace(*backend);
  Executable ours(graph, workspace);
  const auto filled = [&](const char* name, const Shape& shape) {
    auto* data = reinterpret_cast<float*>(workspace.state(name, {DType::F32, shape}));
    for (int64_t i = 0; i < elementCount(shape); ++i) data[i] = static_cast<float>(i % 17) / 13;
    return data;
  };
  float* a = filled("a", transposesA ? Shape{k, m} : Shape{m, k});
  float* b = filled("b", transposesB ? Shape{n, k} : Shape{k, n});
  float* c = filled("c", {m, n});

  using Tag = dnnl::memory::format_tag;
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const dnnl::stream stream(engine);
  const auto memory = [&](float* data, int64_t rows, int64_t columns, bool transposed) {
    return dnnl::memory({{rows, columns}, dnnl::memory::data_type::f32, transposed ? Tag::ba : Tag::ab}, engine, data);
  };
  const std::array memories = {memory(a, m, k, transposesA), memory(b, k, n, transposesB), memory(c, m, n, false)};
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul primitive({engine, memories[0].get_desc(), memories[1].get_desc(), memories[2].get_desc()});
#else
  const dnnl::matmul primitive({{memories[0].get_desc(), memories[1].get_desc(), memories[2].get_desc()}, engine});
#endif

  const std::array<std::function<void()>, 3> contenders = {
      [&] { ours.run(); },
      [&] {
        primitive.execute(stream,
                          {{DNNL_ARG_SRC, memories[0]}, {DNNL_ARG_WEIGHTS, memories[1]}, {DNNL_ARG_DST, memories[2]}});
      },
      [&, p = product] {
        dnnl::sgemm(p.transposesA ? 'T' : 'N', p.transposesB ? 'T' : 'N', p.m, p.n, p.k, 1, a,
                    p.transposesA ? p.m : p.k, b, p.transposesB ? p.k : p.n, 0, c, p.n);
      }};
  std::array<std::vector<double>, 3> speeds;
  for (int round = 0; round < 15; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      speeds[i].push_back(2e-9 * static_cast<double>(m * n * k) / secondsFor(contenders[i]));
    }
  }
  fmt::print("| {} x {} x {} | {}{} | {:.0f} | {:.0f} | {:.0f} |\n", m, n, k, transposesA ? 'T' : 'N',
             transposesB ? 'T' : 'N', median(speeds[0]), median(speeds[1]), median(speeds[2]));
}

}  // namespace
}  // namespace onnxfit::bench

int main() try {
  using onnxfit::bench::Product;
  fmt::print("| M x N x K | Transposed | onnxfit GFLOP/s | oneDNN matmul | oneDNN sgemm |\n|---|---|---|---|---|\n");
  for (const Product& product : {Product{2048, 384, 384, false, false}, Product{2048, 1536, 384, false, false},
                                 Product{2048, 384, 1536, false, true}, Product{384, 1536, 2048, true, false},
                                 Product{512, 3072, 768, false, false}, Product{512, 768, 3072, false, true},
                                 Product{768, 3072, 512, true, false}}) {
    onnxfit::bench::compare(product);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
