// Attention's masks and dropout, computed for a piece of a row at a time.
#pragma once

#include <algorithm>
#include <optional>

#include "backends/cpu/simd/rows.h"
#include "backends/cpu/tile_program.h"

namespace onnxfit::cpu {

/// The batch, head and query of a row of scores.
using RowIndex = std::array<int64_t, 3>;

struct KeyRange {
  int64_t begin;
  int64_t end;

  bool operator==(const KeyRange&) const = default;
  int64_t size() const { return end - begin; }
  KeyRange within(KeyRange outer) const {
    return {std::clamp(begin, outer.begin, outer.end), std::clamp(end, outer.begin, outer.end)};
  }
  KeyRange hull(KeyRange other) const { return {std::min(begin, other.begin), std::max(end, other.end)}; }
};

/// One term, as floats.
class TermProgram {
 public:
  /// `term` is in a graph whose first nodes are Inputs for the operands of `spec`.
  TermProgram(Value term, const KernelSpec& spec) : program_(translate(term, spec)) {}

  int64_t scratchBytes() const;
  bool variesAlong(size_t axis) const;

  /// One thread's registers for the term. Operands that are the same from row to row stay in them.
  struct Frame {
    Frame(const TermProgram& term, std::byte* scratch)
        : tiles(term.program_, scratch), draws(reinterpret_cast<float*>(scratch + term.program_.frameBytes())) {}

    TileProgram::Frame tiles;
    float* draws;
  };
  void evaluate(float* out, const KernelArguments& arguments, Frame& frame, RowIndex row, KeyRange keys) const;

 private:
  /// An operand, or the random numbers for which it is the key.
  struct Source {
    size_t slot;
    Ints strides;
    std::optional<int64_t> stream;
    int64_t perExample;
  };

  TileProgram translate(Value term, const KernelSpec& spec);

  const RowRoutines& rows_ = rowRoutines();
  std::vector<Source> sources_;
  TileProgram program_;
};

/// All the terms of a node. They work in the first `scratchBytes` of the kernel's scratch memory.
class TermRows {
  enum Term : int64_t { kBias, kShown, kKept, kTerms };

 public:
  TermRows(const KernelSpec& spec, int threads);

  int64_t scratchBytes() const { return surveyBytes_ + threads_ * kTerms * termBytes_; }
  int64_t queries() const { return queries_; }
  int64_t keys() const { return keys_; }
  bool drops() const { return programs_[kKept].has_value(); }

  /// Finds which keys each query sees, once for all the heads and examples that share a mask. It goes by the values, so
  /// causal masks, windows, padding and packed sequences are all skipped, however they were spelled.
  /// It may leave out the queries whose `places` are negative.
  void survey(const KernelArguments& arguments, const int64_t* places = nullptr) const;
  /// The keys that a head's first query sees. Each next query's entry is `queryStride` further on.
  const VisibleKeys* visibleKeys(const KernelArguments& arguments, int64_t example, int64_t head) const {
    return &surveyed(arguments, {example, head, 0});
  }
  int64_t queryStride() const { return surveyStrides_[2]; }

  /// Computes rows for one task. A row is valid until the next row of the same term is asked for.
  class Reader {
   public:
    Reader(const TermRows& terms, const KernelArguments& arguments, int thread);

    /// Null if the node lacks the term.
    const float* bias(RowIndex row, KeyRange keys) { return evaluate(kBias, row, keys); }
    const float* shown(RowIndex row, KeyRange keys) { return evaluate(kShown, row, keys); }
    const float* kept(RowIndex row, KeyRange keys) { return terms_.drops() ? evaluate(kKept, row, keys) : nullptr; }

   private:
    const float* evaluate(Term term, RowIndex row, KeyRange keys);

    const TermRows& terms_;
    const KernelArguments& arguments_;
    std::byte* scratch_;
    std::array<std::optional<TermProgram::Frame>, kTerms> frames_;
  };

 private:
  VisibleKeys& surveyed(const KernelArguments& arguments, RowIndex row) const {
    const int64_t place = row[0] * surveyStrides_[0] + row[1] * surveyStrides_[1] + row[2] * surveyStrides_[2];
    return reinterpret_cast<VisibleKeys*>(arguments.scratch)[place];
  }

  const RowRoutines& rows_ = rowRoutines();
  std::array<std::optional<TermProgram>, kTerms> programs_;
  int threads_;
  int64_t queries_ = 0;
  int64_t keys_ = 0;
  int64_t rowBytes_ = 0;
  RowIndex surveyShape_{};
  RowIndex surveyStrides_{};
  int64_t surveyBytes_ = 0;
  int64_t termBytes_ = 0;  // A row of one term, and its frame.
};

}  // namespace onnxfit::cpu
