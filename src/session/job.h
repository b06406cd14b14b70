// What the commands need when several processes run them.
#pragma once

#include "checkpoint/checkpoint.h"
#include "data/dataset.h"
#include "onnx/model.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// Checks `--timeout`.
Timeout timeoutOf(const CommonOptions& options, const Observer& observer);
/// `together`, for a command whose processes watch each other for `--timeout`.
void runJob(const CommonOptions& options, const Observer& observer, const std::function<void()>& work);

/// Each process's text, by rank.
std::vector<std::string> fromAllRanks(const std::string& own);

/// The observer itself on rank 0, and elsewhere one that says nothing.
Observer onRankZero(const Observer& observer, int64_t replica = rank());

/// Rejects a job whose processes differ in what `describe` gives, and names the first difference. That is only called
/// if there are several processes.
void requireAgreement(const std::function<Settings()>& describe);

bool isSameOnAllRanks(const std::string& text);
int64_t largestOnAnyRank(int64_t own);

/// Checksums as text, of a model's files and of arrays.
std::string fingerprint(const onnx::Model& model);
std::string fingerprint(const NamedTensors& arrays);

/// `settings` with the fingerprints of a model and its data.
Settings withFiles(Settings settings, const onnx::Model& model, const NamedTensors& data);

/// The options that the result depends on, by flag. Paths and threads may differ from machine to machine.
Settings describe(const RunOptions& options);
Settings describe(const EvalOptions& options);
Settings describe(const TrainOptions& options);

}  // namespace onnxfit
