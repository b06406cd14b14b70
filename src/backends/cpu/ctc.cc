// CTC, an example to a task. Sums are logarithms in double: the states that end up counting can be e^1000 times less
// likely than others at the same frame.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

double logSum(double a, double b, double c) {
  const double most = std::max({a, b, c});
  return most == kNever ? most : most + std::log(std::exp(a - most) + std::exp(b - most) + std::exp(c - most));
}

/// Even states are blanks, and state 2i + 1 is label i.
struct Example {
  static int64_t columnOf(int64_t state) { return state % 2 * (state / 2 + 1); }
  double emission(int64_t t, int64_t state) const { return emissions[t * width + columnOf(state)]; }
  bool isEnteredBySkipping(int64_t state) const {
    return state % 2 == 1 && state > 1 && state < states && labels[state / 2] != labels[state / 2 - 1];
  }

  /// Fills a row of `alpha` for each frame. Returns the logarithm of the sum over all alignments.
  double forward(double* alpha) const {
    if (frames == 0) return states == 1 ? 0 : kNever;
    for (int64_t s = 0; s < states; ++s) alpha[s] = s < 2 ? emission(0, s) : kNever;
    for (int64_t t = 1; t < frames; ++t, alpha += states) {
      for (int64_t s = 0; s < states; ++s) {
        alpha[states + s] = emission(t, s) + logSum(alpha[s], s > 0 ? alpha[s - 1] : kNever,
                                                    isEnteredBySkipping(s) ? alpha[s - 2] : kNever);
      }
    }
    return logSum(alpha[states - 1], states > 1 ? alpha[states - 2] : kNever, kNever);
  }

  void backward(const double* alpha, double all, double* beta, float* occupancy) const {
    for (int64_t s = 0; s < states; ++s) beta[s] = s + 2 >= states ? 0 : kNever;
    for (int64_t t = frames - 1; t >= 0; --t) {
      for (int64_t s = 0; s < states; ++s) {
        occupancy[t * width + columnOf(s)] += static_cast<float>(std::exp(alpha[t * states + s] + beta[s] - all));
        beta[s] += emission(t, s);
      }
      for (int64_t s = 0; s < states; ++s)
        beta[s] =
            logSum(beta[s], s + 1 < states ? beta[s + 1] : kNever, isEnteredBySkipping(s + 2) ? beta[s + 2] : kNever);
    }
  }

  const float* emissions;
  const int64_t* labels;
  int64_t width;
  int64_t states;
  int64_t frames;
};

bool accepts(const Node& node) { return node.op == Op::Ctc && node.operands[0].dtype() == DType::F32; }

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  const int64_t examples = spec.node.operands[0].dim(0);
  const int64_t frames = spec.node.operands[0].dim(1);
  const int64_t width = spec.node.operands[0].dim(2);
  const int64_t perThread = (frames + 1) * 2 * width;
  const auto run = [=](const KernelArguments& arguments) {
    parallelTasks(examples, [&](int64_t n, int thread) {
      const int64_t* labels = arguments.get<int64_t>(1) + n * (width - 1);
      const int64_t count = std::find_if(labels, labels + width - 1, [](int64_t label) { return label < 0; }) - labels;
      const Example example{arguments.floats(0) + n * frames * width, labels, width, 2 * count + 1,
                            std::clamp<int64_t>(arguments.get<int64_t>(2)[n], 0, frames)};
      double* beta = reinterpret_cast<double*>(arguments.scratch) + thread * perThread;
      double* alpha = beta + example.states;
      float* occupancy = arguments.floats(4) + n * frames * width;
      std::fill_n(occupancy, frames * width, 0.0F);
      const double all = example.forward(alpha);
      arguments.floats(3)[n] = static_cast<float>(-all);
      if (all != kNever) example.backward(alpha, all, beta, occupancy);
    });
  };
  return kernelFrom(run, threads * perThread * static_cast<int64_t>(sizeof(double)));
}

}  // namespace

const KernelFamily kCtcKernels = {accepts, make, everySlot<Form::RowMajor>};

}  // namespace onnxfit::cpu
