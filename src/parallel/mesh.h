#pragma once

#include "ir/collective.h"

namespace onnxfit {

/// The ranks of a run, along three axes. The ranks that split a layer communicate the most, so they are neighbours.
/// Then come the replicas of one stage, and then the stages.
struct Mesh {
  struct Position {
    int64_t device = 0;
    int64_t replica = 0;
    int64_t stage = 0;
  };

  int64_t devices = 1;
  int64_t replicas = 1;
  int64_t stages = 1;

  int64_t ranks() const { return devices * replicas * stages; }
  bool splitsModel() const { return devices * stages > 1; }

  Position positionOf(int64_t rank) const {
    return {rank % devices, rank / devices % replicas, rank / devices / replicas};
  }
  int64_t rankAt(const Position& at) const { return (at.stage * replicas + at.replica) * devices + at.device; }

  /// The ranks that split the same layers for the same examples.
  Grouping tensorGroups() const { return {ranks(), 1, devices}; }
  /// Groups of replicas as groups of ranks, whose members hold the same part of the model.
  Grouping amongRanks(const Grouping& ofReplicas) const {
    return {ofReplicas.replicas * devices * stages, ofReplicas.stride * devices, ofReplicas.size};
  }
};

}  // namespace onnxfit
