// LoRA adapters as the PEFT library stores them: a folder with adapter_config.json and adapter_model.safetensors.
#pragma once

#include "base/file.h"

namespace onnxfit {

struct PeftAdapter {
  struct Factors {
    Tensor down;  ///< lora_A
    Tensor up;    ///< lora_B
  };

  /// Whether an adapter's path means this format.
  static bool isFolder(const std::string& path);
  static std::string tensorsIn(const std::string& folder) { return folder + "/adapter_model.safetensors"; }

  /// `file` is that of the tensors. Rejects the variants of LoRA that compute something else.
  static PeftAdapter read(const std::string& folder, const std::shared_ptr<const MappedFile>& file);
  void write(const std::string& folder) const;

  int64_t rank = 0;
  double alpha = 0;
  bool areWeightsByInput = false;          ///< As in GPT-2's layers. PEFT calls it `fan_in_fan_out`.
  std::map<std::string, Factors> modules;  ///< By name, such as "model.layers.0.self_attn.q_proj".
};

/// The file that holds the tensors of an adapter of either format.
inline std::string adapterFileOf(const std::string& path) {
  return PeftAdapter::isFolder(path) ? PeftAdapter::tensorsIn(path) : path;
}

/// Rejects a path at which no adapter could be written. Leaves nothing behind.
void checkAdapterPath(const std::string& path);

}  // namespace onnxfit
