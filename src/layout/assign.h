#pragma once

#include <functional>

#include "layout/creators.h"
#include "layout/view.h"

namespace onnxfit {

/// What a kernel needs of a tensor's strides.
enum class Form {
  Any,
  ContiguousRows,  ///< The last axis has stride 1.
  RowMajor,
  ChannelsLast,
};

/// A back end's needs, as data.
struct LayoutRules {
  std::function<Form(const Node&, size_t position)> operand;
  std::function<Form(const Node&, size_t position)> result;
  /// For a kernel that needs more than a Form can say: a slot's exact packing. Slots count operands, then results.
  std::function<std::optional<Packing>(const Node&, size_t slot)> packing = [](const Node&, size_t) {
    return std::nullopt;
  };
  CreatorRule creator = [](const Node&, size_t) { return std::nullopt; };
  /// If false, every result is row-major unless its kernel needs another form.
  bool followsReaders = true;
};

struct LaidOutGraph {
  Graph graph;
  std::vector<View> views;  ///< By value id.

  const View& viewOf(Value value) const { return views[value.id()]; }
};

/// Gives every value a view. A kernel that may write in any order writes in the one that its readers want, or else in
/// its operand's. Where a reader cannot take the view that it gets, a Copy is inserted. Leaves are row-major, and each
/// output and update ends up as the whole of a row-major tensor that a kernel wrote.
LaidOutGraph assignLayouts(const Graph& graph, const LayoutRules& rules);

}  // namespace onnxfit
