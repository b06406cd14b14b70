// Arrays in memory, as a Model takes and returns them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "onnxfit/error.h"

namespace onnxfit {

/// Elements in row-major order. Copies share them, and onnxfit never writes to those that it is given.
struct Array {
  /// Takes over the vector.
  template <class T>
  static Array of(std::vector<T> values, std::vector<int64_t> shape) {
    const auto owner = std::make_shared<const std::vector<T>>(std::move(values));
    Array array{dtypeOf<T>(), std::move(shape), {owner, owner->data()}};
    if (array.size() != std::ssize(*owner)) {
      throw UserError("an array has " + std::to_string(owner->size()) + " values, but its shape needs " +
                      std::to_string(array.size()));
    }
    return array;
  }

  /// Copies nothing. The memory must last as long as the call that is given the array.
  template <class T>
  static Array view(const T* values, std::vector<int64_t> shape) {
    return {dtypeOf<T>(), std::move(shape), {std::shared_ptr<void>(), values}};
  }

  /// Valid while this array or a copy of it lives.
  template <class T>
  std::span<const T> values() const {
    if (dtype != dtypeOf<T>()) throw UserError("the array holds " + dtype + ", not " + dtypeOf<T>());
    return {static_cast<const T*>(data.get()), static_cast<size_t>(size())};
  }

  int64_t size() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

  std::string dtype;  ///< NumPy's name, such as "float32", "int64" or "bool"; or "bfloat16".
  std::vector<int64_t> shape;
  std::shared_ptr<const void> data;

 private:
  template <class T>
  static std::string dtypeOf() {
    static_assert(std::is_arithmetic_v<T>);
    const std::string kind = std::is_floating_point_v<T> ? "float" : std::is_signed_v<T> ? "int" : "uint";
    return std::is_same_v<T, bool> ? "bool" : kind + std::to_string(8 * sizeof(T));
  }
};

/// By name, as in a data file.
using Arrays = std::map<std::string, Array>;

}  // namespace onnxfit
