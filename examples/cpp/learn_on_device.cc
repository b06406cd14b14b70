// An application that learns its user's three gestures from sensor readings, as they arrive.
//
//   learn_on_device MODEL.onnx TUNED.onnx
//
// The model has one input, float32 [batch, 4]. Its last layer is replaced, and the readings are simulated.
#include <onnxfit/model.h>

#include <algorithm>
#include <iostream>
#include <random>

namespace {

using onnxfit::Array;

constexpr int64_t kSensors = 4;
constexpr int64_t kGestures = 3;

/// Each gesture moves one sensor most.
onnxfit::Arrays record(const std::string& input, int64_t count, std::mt19937& random) {
  std::normal_distribution<float> noise(0, 0.2F);
  std::vector<float> readings;
  std::vector<int64_t> gestures;
  for (int64_t i = 0; i < count; ++i) {
    gestures.push_back(static_cast<int64_t>(random() % kGestures));
    for (int64_t sensor = 0; sensor < kSensors; ++sensor) {
      readings.push_back(noise(random) + (sensor == gestures.back() ? 1.0F : 0.0F));
    }
  }
  return {{input, Array::of(std::move(readings), {count, kSensors})},
          {"labels", Array::of(std::move(gestures), {count})}};
}

void learn(const std::string& path, const std::string& tunedPath) {
  onnxfit::TrainOptions options;
  options.head = "classifier:" + std::to_string(kGestures);
  options.lr = 0.02;
  options.threads = 1;
  onnxfit::Model model(path, options);
  const std::string input = model.inputs().at(0);

  std::mt19937 random(0);
  const onnxfit::Arrays heldOut = record(input, 200, random);
  std::cout << "accuracy before: " << model.evaluate(heldOut).accuracy.value() << "\n";
  for (int round = 0; round < 100; ++round) model.step(record(input, 8, random));
  std::cout << "accuracy after: " << model.evaluate(heldOut).accuracy.value() << "\n";

  const float reading[kSensors] = {0, 0, 1, 0};
  const Array logits = model.predict(onnxfit::Arrays{{input, Array::view(reading, {1, kSensors})}}).at("logits");
  const std::span<const float> scores = logits.values<float>();
  std::cout << "gesture: " << std::ranges::max_element(scores) - scores.begin() << "\n";
  model.save(tunedPath);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw onnxfit::UserError("usage: learn_on_device MODEL.onnx TUNED.onnx");
    learn(argv[1], argv[2]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
