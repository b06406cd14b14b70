#pragma once

#include <array>

#include "compile/distribution.h"
#include "compile/shard_spec.h"
#include "model/weights.h"
#include "train/step.h"

namespace onnxfit {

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
  StateTable(const StoredTensors& tensors, const Optimizer& optimizer, Distribution distribution,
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
