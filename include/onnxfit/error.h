#pragma once

#include <stdexcept>

namespace onnxfit {

/// Anything that onnxfit could not do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A fault in the options, the model or the data. The message names the place and the cure.
class UserError : public Error {
 public:
  using Error::Error;
};

}  // namespace onnxfit
