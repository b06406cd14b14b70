#pragma once

#include <array>

#include "compile/distribution.h"
#include "compile/module.h"
#include "layout/weight_layout.h"
#include "parallel/placement.h"
#include "train/step.h"

namespace onnxfit {

/// What one rank has of a State: its device's part, in that part's layout, and of that perhaps only a shard.
struct ShardSpec {
  bool isHeld = true;  ///< False on all stages but one.
  /// Of the ranks that hold the same elements, the first answers for them.
  bool answers = true;
  std::optional<Split> split;
  int64_t device = 0;
  bool isShard = false;
  WeightLayout layout;
  TensorType type;  ///< As the graphs declare it.
  Chunk chunk;      ///< Of the stored order.

  /// Whether `chunk` is also a stretch of the whole tensor in logical order.
  bool isStretch() const { return !split && layout.isRowMajor(); }
  bool storesAlike(const ShardSpec& other) const {
    return isHeld == other.isHeld && split == other.split && device == other.device && type == other.type &&
           chunk.first == other.chunk.first && layout.storesAlike(other.layout);
  }
};

/// The whole, logical tensor, from the elements of each rank that answers for some. None if there are no `vectors`.
Tensor assemble(const TensorType& type, const std::vector<ShardSpec>& specs, const std::vector<Tensor>& vectors);

/// Every State that a run's graphs may share, and how the ranks hold it. A State takes memory only once it is used.
class StateTable {
 public:
  struct Row {
    StateKind kind;
    std::string owner;    ///< The weight whose stage, split and layout it has. Empty for a sum of losses.
    TensorType type;      ///< Its owner's, whole and logical. A row list, a total and a fault record have their own.
    Placement placement;  ///< Among the replicas.
  };

  /// `layouts` has an entry for each device that has a part of the layers, or none at all.
  StateTable(const Module& module, const Optimizer& optimizer, Distribution distribution,
             std::vector<WeightLayouts> layouts = {});

  const Distribution& distribution() const { return distribution_; }
  const std::vector<WeightLayouts>& layouts() const { return layouts_; }

  bool contains(const std::string& name) const { return rows_.contains(name); }
  const Row& at(const std::string& name) const;
  /// The types of the States of these kinds, by name.
  std::map<std::string, TensorType> ofKinds(std::initializer_list<StateKind> kinds) const;
  const std::vector<std::string>& namesOf(StateKind kind) const { return names_.at(static_cast<size_t>(kind)); }
  /// The name of a weight's StateKind::BestWeight.
  static std::string bestOf(const std::string& weight) { return "onnxfit::best/" + weight; }

  int64_t stageOf(const std::string& name) const { return distribution_.stages.homeOf(at(name).owner); }
  ShardSpec specOf(const std::string& name, int64_t rank) const;

 private:
  Placement place(StateKind kind, const TensorType& type) const;

  Distribution distribution_;
  std::vector<WeightLayouts> layouts_;
  std::map<std::string, Row> rows_;
  std::array<std::vector<std::string>, static_cast<size_t>(StateKind::FaultRecord) + 1> names_;  // By kind.
};

}  // namespace onnxfit
