#pragma once

#include "ir/graph.h"

namespace onnxfit::reference {

/// Roughly what it takes the oracle to evaluate some nodes.
struct Cost {
  double elements = 0;
  double operations = 0;
  bool readsData = false;  ///< One of the nodes is an Input or a State.

  void add(const Node& node);
  /// Rejects a cost above the limits on compiling a model.
  void check() const;
};

}  // namespace onnxfit::reference
