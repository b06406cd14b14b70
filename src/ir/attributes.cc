#include "ir/attributes.h"

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/random.h"

namespace onnxfit {

Attributes::Attributes(std::initializer_list<Entry> entries) {
  for (const auto& [name, value] : entries) set(name, value);
}

void Attributes::set(const std::string& name, Attribute value) {
  const auto place = std::ranges::lower_bound(entries_, name, {}, &Entry::first);
  if (place != entries_.end() && place->first == name) {
    place->second = std::move(value);
  } else {
    entries_.emplace(place, name, std::move(value));
  }
}

bool Attributes::has(std::string_view name) const {
  return std::ranges::find(entries_, name, &Entry::first) != entries_.end();
}

template <class T>
const T& Attributes::get(std::string_view name) const {
  const auto entry = std::ranges::find(entries_, name, &Entry::first);
  const T* value = entry == entries_.end() ? nullptr : std::get_if<T>(&entry->second);
  if (value == nullptr) fail("attribute \"{}\" is missing or of the wrong kind", name);
  return *value;
}

int64_t Attributes::integer(std::string_view name) const { return get<int64_t>(name); }
double Attributes::real(std::string_view name) const { return get<double>(name); }
const Ints& Attributes::ints(std::string_view name) const { return get<Ints>(name); }
const std::string& Attributes::text(std::string_view name) const { return get<std::string>(name); }
const Tensor& Attributes::tensor(std::string_view name) const { return get<Tensor>(name); }
const Graph& Attributes::graph(std::string_view name) const { return *get<std::shared_ptr<const Graph>>(name); }

size_t Attributes::hash() const {
  constexpr size_t kBytesHashed = 64;
  size_t hash = 0;
  const auto add = [&](Bytes bytes) {
    hash = mixBits(hash + std::hash<std::string_view>()(asText(bytes.first(std::min(bytes.size(), kBytesHashed)))));
  };
  for (const auto& [name, value] : entries_) {
    if (const auto* integer = std::get_if<int64_t>(&value)) hash = mixBits(hash + *integer);
    if (const auto* ints = std::get_if<Ints>(&value)) add(std::as_bytes(std::span(*ints)));
    if (const auto* text = std::get_if<std::string>(&value)) add(asBytes(*text));
    if (const auto* tensor = std::get_if<Tensor>(&value)) add(tensor->bytes());
    if (const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&value))
      hash += std::hash<const void*>()(&**graph);
  }
  return hash;
}

bool Attributes::operator==(const Attributes& other) const = default;

}  // namespace onnxfit
