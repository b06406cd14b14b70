#pragma once

#include "ir/graph.h"

namespace onnxfit::reference {

/// Roughly what it takes the oracle to evaluate some nodes.
struct Cost {
  double elements = 0;
  double operations = 0;
  bool readsData = false;  ///< One of them is an Input or a State.

  void add(const Node& node);
  /// Rejects more than compiling a model may take.
  void check() const;
};

}  // namespace onnxfit::reference
