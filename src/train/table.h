// Weights that the model only looks rows up in, so that their gradients are zero in all other rows.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace onnxfit {

/// Some rows of a table's gradient. An index of -1 marks a row that does not count.
struct RowList {
  Value indices;
  Value rows;  ///< The axes of the indices, and then those of one row.
};

/// The lookups in one weight, which may have seen it reshaped or transposed, and along any one axis.
class Table {
 public:
  /// The table that has this gradient. None if the weight has any other use, as a tied one does.
  static std::optional<Table> withGradient(Value gradient);

  /// Whether its rows are those of the weight as it is stored.
  bool isPlain() const { return views_.empty() && axis_ == 0; }
  int64_t lookupCount() const;
  /// The length of a list for so many lookups, or 0 if the whole gradient costs less.
  int64_t capacityFor(int64_t lookups) const;
  TensorType rowsType(int64_t count) const;

  /// The gradient, plus an `earlier` one, with each row that was looked up listed once.
  RowList coalesce(int64_t capacity, const std::optional<RowList>& earlier = {}) const;
  /// For each row, how often it was looked up.
  Value timesLookedUp() const;
  /// For each row, how often a list has it.
  Value timesListed(Value indices) const;

  /// Some rows of anything that broadcasts to the weight's shape.
  Value take(Value whole, Value indices) const;
  /// Something of the weight's shape, with the list's rows in place of its own.
  Value put(Value whole, const RowList& list) const;
  /// The list in the weight's shape, with zeros for the other rows.
  Value spread(const RowList& list) const;
  /// One value for each row, repeated to the weight's shape.
  Value alongRows(Value column) const;

 private:
  struct Lookup {
    RowList gradient;
    Attributes hints;
  };

  bool collectLookups(Value gradient);
  /// From the weight's shape to one with the rows along the first axis, and back.
  Value asRows(Value whole) const;
  Value asWeight(Value rows) const;

  TensorType weightType_;
  TensorType type_;                 // With the rows along the first axis.
  std::vector<const Node*> views_;  // On the gradient's way from the lookups to the weight, the last first.
  int64_t axis_ = 0;
  std::vector<Lookup> lookups_;
};

}  // namespace onnxfit
