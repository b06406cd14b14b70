#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/tensor.h"

namespace onnxfit {

class Graph;

using Attribute = std::variant<int64_t, double, Ints, std::string, Tensor, std::shared_ptr<const Graph>>;

/// A node's compile-time parameters. Asking for one that is absent, or of another kind, is an error.
class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries);

  void set(const std::string& name, Attribute value);
  bool has(std::string_view name) const;

  int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  const Ints& ints(std::string_view name) const;
  const std::string& text(std::string_view name) const;
  const Tensor& tensor(std::string_view name) const;
  const Graph& graph(std::string_view name) const;

  /// Sorted by name.
  const std::vector<Entry>& entries() const { return entries_; }
  size_t hash() const;
  bool operator==(const Attributes& other) const;

 private:
  template <class T>
  const T& get(std::string_view name) const;

  std::vector<Entry> entries_;
};

}  // namespace onnxfit
