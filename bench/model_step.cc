// Prints the microseconds that Model::step takes on a model with an input "x" of 4 features. See python_step.py.
#include <fmt/format.h>

#include <ctime>

#include "onnxfit/model.h"

int main(int argc, char** argv) {
  using onnxfit::Array;
  if (argc != 3) return 2;
  const int steps = std::stoi(argv[2]);
  onnxfit::TrainOptions options;
  options.loss = "cross-entropy";
  options.threads = 1;
  onnxfit::Model model(argv[1], options);
  const onnxfit::Arrays batch = {{"x", Array::of(std::vector<float>(32, 1), {8, 4})},
                                 {"labels", Array::of(std::vector<int64_t>(8), {8})}};
  model.step(batch);
  const std::clock_t start = std::clock();
  for (int i = 0; i < steps; ++i) model.step(batch);
  fmt::print("{}\n", 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / steps);
}
