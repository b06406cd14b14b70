// How a direct convolution is cut into boxes of pixels, and where a box's channels lie in scratch memory.
//
// Along an axis with a stride, the forward operation's input is split into phases: the positions with the same
// remainder. Each phase of each channel gets a plane of its own, with the padding written out. Every place of the
// window is then a constant offset, whatever the rank, strides and dilations.
#pragma once

#include <array>

#include "backends/cpu/simd/direct.h"
#include "ir/window.h"

namespace onnxfit::cpu {

class DirectTiling {
 public:
  /// The examples, and three spatial axes.
  using Axes = std::array<int64_t, 4>;

  /// A tensor's strides. For the weights, the target channels stand in place of the examples.
  struct Image {
    explicit Image(const Ints& strides);

    int64_t channelStride;
    Axes strides;
  };

  /// A task's unit of work.
  struct Box {
    int64_t firstGroup;
    int64_t groups;
    Axes corner;
  };

  /// The input's gradient `isBackward`: its source is the output, and its target the input. This lists nothing yet, so
  /// it is cheap enough to ask for the cost.
  DirectTiling(const SlidingWindow& sliding, int64_t groups, bool isBackward);

  /// For each multiply-add that is needed: how many are done, and how many floats go into or out of planes.
  double multiplyAddsPerProduct(int64_t lanes) const;
  double copiesPerProduct() const;

  int64_t sources() const { return source_.channels; }  ///< A group's channels, as are the targets.
  int64_t targets() const { return target_.channels; }
  int64_t targetPhases() const { return target_.phaseCount(); }
  int64_t boxesPerGroup() const;
  int64_t bundles() const { return ceilDiv(groups_, bundle_); }
  Box boxAt(int64_t bundle, int64_t index) const;
  int64_t productsPerBox() const;

  int64_t planeStride() const { return planeStride_; }
  /// The planes of one group.
  int64_t sourceFloats() const { return sources() * source_.phaseCount() * planeStride_; }
  int64_t targetFloats() const { return targets() * planeStride_; }
  int64_t bundleSize() const { return bundle_; }

  /// Vectors that cover a box's pixels in a plane.
  Ints listVectors(int64_t lanes) const;
  /// For each phase of the target.
  std::vector<std::vector<DirectTerm>> listTerms(const Image& weights) const;

  /// Loading clears the planes first, unless the box and its halo lie wholly inside the tensor.
  void loadSource(float* planes, const float* tensor, const Image& image, const Box& box) const;
  void loadTarget(float* planes, const float* tensor, const Image& image, const Box& box) const;
  void storeTarget(float* tensor, const Image& image, const float* planes, const Box& box, int64_t phase) const;

 private:
  /// How the source's or the target's positions map to those in a plane.
  struct Side {
    int64_t phaseCount() const;
    Axes phaseAt(int64_t index) const;

    int64_t channels;
    Axes size;
    Axes steps;
    Axes origin;  ///< Of a plane, from the box's corner.
    Axes halo;    ///< How much a plane has beyond the box.
    std::array<Ints, 4> phases;
  };

  /// The pixels that a phase of a tensor and its planes share.
  struct Overlap;

  void chooseBox();
  Overlap overlapOf(const Side& side, const Image& image, const Box& box, int64_t phase, int64_t planes) const;
  void load(const Side& side, float* planes, const float* tensor, const Image& image, const Box& box) const;

  bool isBackward_;
  int64_t groups_;
  Axes window_;
  Axes strides_;
  Axes dilations_;
  Axes padding_;
  Side source_;
  Side target_;
  Axes grid_;       // The positions of one phase of the target.
  int64_t bundle_;  // The groups in a box.
  Axes box_;
  Axes pitch_;  // The strides in a plane.
  int64_t planeStride_;
};

}  // namespace onnxfit::cpu
