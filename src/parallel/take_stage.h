#pragma once

#include "parallel/mark_stages.h"
#include "parallel/mesh.h"

namespace onnxfit {

/// One stage's nodes of a marked step, in the order of the timetable, with a Send or
/// a Receive for each value that crosses. Every stage gets all outputs.
///
/// All stages put their transfers in one common order, and none waits to start one, so they cannot deadlock.
Graph takeStage(const Graph& step, const HomeOf& homeOf, const Mesh& mesh, const Mesh::Position& position);

}  // namespace onnxfit
