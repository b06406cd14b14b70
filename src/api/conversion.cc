#include "api/conversion.h"

#include "base/error.h"

namespace onnxfit {
namespace {

DType dtypeNamed(const std::string& name) {
  if (const std::optional<DType> dtype = dtypeWithName(name)) return *dtype;
  reject("its dtype is {}, but it must hold bools, integers or floats", name);
}

Tensor asTensor(const Array& array) {
  const TensorType type{array.dtype == kCodesOfStrings ? DType::U64 : dtypeNamed(array.dtype), array.shape};
  if (type.size() == 0) return Tensor(type);
  if (array.data == nullptr) reject("its data is a null pointer");
  return {type, static_cast<const std::byte*>(array.data.get()), array.data};
}

}  // namespace

ArrayFile asArrayFile(std::string name, const Arrays& arrays) {
  ArrayFile file{.path = std::move(name)};
  for (const auto& [key, array] : arrays) {
    try {
      file.arrays.emplace(key, asTensor(array));
      if (array.dtype == kCodesOfStrings) reject("it holds strings, but must hold bools, integers or floats");
    } catch (const UserError& error) {
      file.unreadable[key] = error.what();
    }
  }
  return file;
}

Source asSource(std::string name, const Data& data) {
  if (const auto* path = std::get_if<std::string>(&data)) return ArrayFile::read(*path);
  if (const auto* arrays = std::get_if<Arrays>(&data)) return asArrayFile(std::move(name), *arrays);
  const auto& batches = std::get<Batches>(data);
  if (!batches.start) reject("{}: its batches have no `start`", name);
  const auto start = [&batches]() -> Stream::Pass {
    return [pass = batches.start()]() -> std::optional<ArrayFile> {
      const std::optional<Arrays> batch = pass ? pass() : std::nullopt;
      return batch ? std::optional(asArrayFile("", *batch)) : std::nullopt;
    };
  };
  return Stream{std::move(name), start, batches.count};
}

Arrays asArrays(const NamedTensors& tensors) {
  Arrays arrays;
  for (const auto& [name, tensor] : tensors) {
    const auto owner = std::make_shared<const Tensor>(tensor);
    arrays[name] = {std::string(nameOf(tensor.dtype())), tensor.shape(), {owner, owner->data()}};
  }
  return arrays;
}

}  // namespace onnxfit
