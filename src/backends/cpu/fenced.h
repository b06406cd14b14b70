#pragma once

#include "runtime/backend.h"

namespace onnxfit::cpu {

/// AddressSanitizer cannot see the borders between the tensors of an arena. So this runs the kernel on copies that are
/// heap blocks of their own, and on scratch memory that is full of NaN.
std::unique_ptr<Kernel> fenced(std::unique_ptr<Kernel> kernel, const KernelSpec& spec);

}  // namespace onnxfit::cpu
