#pragma once

#include <span>

#include "ir/collective.h"

namespace onnxfit {

/// Reduces `count` elements of each term, in the order of the terms. `result` may be one of them.
/// For Local, the only term is the member's own.
void combine(Reduction reduction, DType dtype, std::span<std::byte* const> terms, std::byte* result, int64_t count);

}  // namespace onnxfit
