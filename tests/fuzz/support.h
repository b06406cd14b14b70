// A target may refuse its input with a UserError. Any other exception, a sanitizer's report, a hang or running out of
// memory is a finding.
#pragma once

#include <string>
#include <string_view>

#include "base/error.h"
#include "base/file.h"
#include "data/arrays.h"

namespace onnxfit::fuzz {

/// A path in a temporary folder that lasts as long as the process.
std::string scratchPath(std::string_view name);
/// Writes a file there, and returns its path.
std::string scratchFile(std::string_view name, std::string_view contents);

/// A JSON header, a zero byte and the elements become a safetensors file, so that an edit need not mend the header's
/// length. Any other text stays as it is.
std::string asSafetensors(std::string_view text);

/// Reads every element, and converts it as a batch would.
void useArray(const Tensor& array);
void useArrays(const std::string& path);

template <class Work>
void mayRefuse(const Work& work) {
  try {
    work();
  } catch (const UserError&) {
    // Which is the right answer to most inputs.
  }
}

/// Each target defines this.
void testInput(std::string_view input);

}  // namespace onnxfit::fuzz
