// The parts that the attention operators share. Heads are [batch, head, position, feature].
#pragma once

#include <limits>

#include "onnx/lowering.h"

namespace onnxfit::onnx {

inline constexpr double kMasked = -std::numeric_limits<double>::infinity();
/// An attribute of our own, by which `--dropout` gives an attention node a ratio for its weights in Mode::Training.
inline constexpr const char* kAttentionDropout = "onnxfit_dropout";

/// From [batch, position, heads * features].
Value splitHeads(Value x, int64_t heads);
Value mergeHeads(Value x);
/// `past`, which may be absent, and then `x`.
Value afterPast(Value past, Value x);

/// Turns pairs of the first features by angles whose cosines and sines broadcast to [batch, position, pairs].
/// A pair is two neighbours if `interleaved`, and otherwise one feature from each half.
Value rotate(Value x, Value cosines, Value sines, bool interleaved);
/// The number of pairs that a node's "rotary_embedding_dim" asks to turn in `x`.
int64_t rotaryPairs(const OnnxNode& node, Value x);

/// The attribute "scale", where 0 or none means 1 / sqrt(features).
double scaleOrDefault(const OnnxNode& node, Value q);

/// softmax(cap(scale * q k') + bias) v, in which keys and values may have fewer heads than queries.
/// A query that may see no key gives zeros.
class Attention {
 public:
  Attention(Value q, Value k, Value v, double scale);

  /// [batch, head, query, key]
  const Shape& shape() const { return shape_; }
  Value queryPositions() const { return iota(q_.graph(), shape_, 2); }
  Value keyPositions() const { return iota(q_.graph(), shape_, 3); }

  void addBias(Value bias, std::string_view name);
  void keepOnly(Value visible);
  /// Query i sees the keys up to i + offset.
  void makeCausal(Operand offset) { keepOnly(lessEqual(keyPositions(), queryPositions() + offset)); }
  /// Query i sees the keys from i + offset - left to i + offset + right. A side of -1 has no bound.
  void keepWindow(Operand offset, int64_t left, int64_t right);
  /// Bounds the scores by cap * tanh(score / cap), unless `cap` is 0.
  void setSoftcap(double cap);
  /// Gives each head one more score, which takes a share of the softmax and has no value.
  void setSinks(Value sinks) { sinks_ = sinks; }
  /// Follows the node's `kAttentionDropout`, if it has one.
  void setDropout(const OnnxNode& node);

  Value product() const;
  Value capped() const;
  Value biased() const { return capped() + bias_; }
  Value weights() const;
  Value result() const;

 private:
  Value q_;
  Value k_;
  Value v_;
  double scale_;
  Shape shape_;
  Value bias_;  ///< Not broadcast further than it has to be.
  double softcap_ = 0;
  Value sinks_;
  Value kept_;  ///< The weights that dropout keeps, and multiplies by `boost_`. Null without dropout.
  double boost_ = 1;
};

}  // namespace onnxfit::onnx
