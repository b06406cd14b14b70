#include "checkpoint/peft.h"

#include <cmath>
#include <filesystem>

#include "base/error.h"
#include "base/json.h"
#include "data/safetensors.h"

namespace onnxfit {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::string_view kPrefix = "base_model.model.";
constexpr std::string_view kDown = ".lora_A.weight";
constexpr std::string_view kUp = ".lora_B.weight";
constexpr const char* kCure = "Merge it with PEFT, and export the result.";

std::string configIn(const std::string& folder) { return folder + "/adapter_config.json"; }

void readConfig(const Json& config, PeftAdapter& adapter) {
  if (!config.is_object() || config.value("peft_type", Json()) != "LORA") reject("this is no LoRA adapter. {}", kCure);
  const auto isSet = [&](const char* key) {
    const Json value = config.value(key, Json());
    return !value.empty() && value != false;
  };
  for (const char* key : {"use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "layer_replication",
                          "alora_invocation_tokens", "target_parameters"}) {
    if (isSet(key)) reject("it sets \"{}\", which onnxfit does not compute. {}", key, kCure);
  }
  // These start by changing the base weights, so the factors alone are not the adapter.
  const Json start = config.value("init_lora_weights", Json(true));
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal")
    reject("its start, {}, has changed the model's own weights. {}", start.dump(), kCure);
  const Json rank = config.value("r", Json());
  const Json alpha = config.value("lora_alpha", Json());
  if (!rank.is_number_integer() || rank < 1 || !alpha.is_number()) reject("it has no \"r\" or no \"lora_alpha\"");
  adapter.rank = rank;
  adapter.alpha = alpha.get<double>() * (isSet("use_rslora") ? std::sqrt(adapter.rank) : 1);
}

}  // namespace

bool PeftAdapter::isFolder(const std::string& path) {
  std::error_code ignored;
  return path.ends_with('/') || fs::is_directory(path, ignored);
}

PeftAdapter PeftAdapter::read(const std::string& folder, const std::shared_ptr<const MappedFile>& file) {
  PeftAdapter adapter;
  const auto config = MappedFile::open(configIn(folder));
  within(configIn(folder), [&] { readConfig(parseJson(asText(config->bytes())), adapter); });
  within(tensorsIn(folder), [&] {
    ArrayFile arrays;
    readSafetensors(file, arrays);
    for (const auto& [name, tensor] : arrays.arrays) {
      if (!name.ends_with(kDown) && !name.ends_with(kUp)) reject("\"{}\" is no LoRA factor. {}", name, kCure);
      std::string module = name.substr(0, name.size() - kDown.size());
      if (module.starts_with(kPrefix)) module.erase(0, kPrefix.size());
      if (!isFloat(tensor.dtype())) reject("\"{}\" holds no floats", name);
      (name.ends_with(kDown) ? adapter.modules[module].down : adapter.modules[module].up) = tensor;
    }
    if (adapter.modules.empty()) reject("it has no factors");
  });
  return adapter;
}

void PeftAdapter::write(const std::string& folder) const {
  std::error_code ignored;
  fs::create_directory(folder, ignored);
  NamedTensors tensors;
  std::map<std::string, TensorType> types;
  for (const auto& [module, factors] : modules) {
    tensors[fmt::format("{}{}{}", kPrefix, module, kDown)] = factors.down;
    tensors[fmt::format("{}{}{}", kPrefix, module, kUp)] = factors.up;
  }
  for (const auto& [name, tensor] : tensors) types[name] = tensor.type();
  SafetensorsWriter writer(tensorsIn(folder), types, {{"format", "pt"}});
  for (const auto& [name, tensor] : tensors) writer.write(name, tensor.bytes());

  const Json settings = {{"peft_type", "LORA"},
                         {"r", rank},
                         {"lora_alpha", alpha},
                         {"fan_in_fan_out", areWeightsByInput},
                         {"target_modules", keysOf(modules)}};
  AtomicFile config(configIn(folder));
  config.write(asBytes(settings.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"));
  writer.commit();
  config.commit();
}

void checkAdapterPath(const std::string& path) {
  std::error_code ignored;
  const bool isNewFolder = PeftAdapter::isFolder(path) && !fs::exists(path, ignored);
  checkWritable(isNewFolder ? path.substr(0, path.find_last_not_of('/') + 1) : adapterFileOf(path));
}

}  // namespace onnxfit
