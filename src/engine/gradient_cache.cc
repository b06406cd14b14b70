#include "engine/gradient_cache.h"

namespace onnxfit {

void GradientCache::add(const Batch& part, const std::string& path, const RandomStream& random) {
  parts_.push_back(rank_.run({GraphSpec::Kind::Features, mode_}, part, path, random).at(kFeatures));
}

// This is small beside the model, so each replica does all of it.
NamedTensors GradientCache::compare() {
  const Tensor features = joinRows(parts_);
  Batch whole = wholeBatch({{kFeatures, features}});
  NamedTensors outputs = rank_.executable({GraphSpec::Kind::Comparison}, whole)(whole.arrays);
  annotations_ = {{kFeatures, features},
                  {kFeatureGradients, outputs.at(kFeatureGradients)},
                  {kExampleLosses, outputs.at(kExampleLosses)}};
  return outputs;
}

void GradientCache::annotate(Batch& part, int64_t first) const {
  for (const auto& [name, rows] : annotations_) {
    const int64_t width = elementCount(rows.shape(), 1, rows.rank());
    part.arrays[name] =
        chunkOf(rows, {first * width, part.examples * width}).reshaped(replaced(rows.shape(), 0, part.examples));
  }
}

}  // namespace onnxfit
