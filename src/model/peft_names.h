// PEFT names a layer by its module in the model's source. Exporters keep that as the path of its node.
#pragma once

#include "checkpoint/adapter.h"
#include "checkpoint/peft.h"
#include "model/lora_targets.h"

namespace onnxfit {

/// Rejects targets that PEFT has no name or no form for.
PeftAdapter toPeft(const Adapter& adapter, const LoraTargets& targets);
/// The factors by the names of those `targets` that they belong to. Rejects a module that is not among them.
Adapter fromPeft(const PeftAdapter& peft, const LoraTargets& targets);

}  // namespace onnxfit
