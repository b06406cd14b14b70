// Using the library in a child that `fork` has made, which has none of its parent's other threads.
#pragma once

namespace onnxfit::python {

/// From now on, a thread that forks first ends its OpenMP threads, for which the child would wait for ever.
void prepareForForks();

/// Marks a call of the library. A child that was forked during one may have locks that nobody will release, and weights
/// that are half updated, so there this throws.
class LibraryCall {
 public:
  LibraryCall();
  LibraryCall(const LibraryCall&) = delete;
  LibraryCall& operator=(const LibraryCall&) = delete;
  ~LibraryCall();
};

}  // namespace onnxfit::python
