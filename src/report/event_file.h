#pragma once

#include <cstdio>
#include <map>
#include <memory>
#include <string>

namespace onnxfit {

/// A value for each curve that has one at some step, by TensorBoard's kind of name: "train/loss".
using Scalars = std::map<std::string, double>;

/// A new file of TensorBoard's events, flushed as it is written. Files that are in the folder already stay as they are.
class EventFile {
 public:
  /// TensorBoard hides what earlier files have from `firstStep` on.
  EventFile(const std::string& folder, int64_t firstStep);

  void write(int64_t step, const Scalars& scalars);

 private:
  void writeRecord(const std::string& event);

  std::string path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, std::fclose};
};

}  // namespace onnxfit
