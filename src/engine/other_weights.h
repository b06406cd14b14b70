#pragma once

#include "engine/engine.h"

namespace onnxfit {

/// By the name of a weight's State: what gives its whole value, in any float type. Every rank calls each in turn.
using OtherWeights = std::map<std::string, std::function<Tensor(Rank&)>>;

/// Runs `work` while the engine holds these weights, and then gives it its own back, bit for bit.
void withOtherWeights(Engine& engine, const OtherWeights& others, const std::function<void()>& work);

}  // namespace onnxfit
