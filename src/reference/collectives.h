#pragma once

#include "reference/oracle.h"

namespace onnxfit::reference {

/// One replica's results of a collective, from the operands of every member of its group, in their order.
Tensors evaluateCollective(const Node& node, const std::vector<Tensors>& operandsByMember, int64_t member);

}  // namespace onnxfit::reference
