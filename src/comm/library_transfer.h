#pragma once

#include "comm/transfer.h"
#include "comm/transport.h"

namespace onnxfit {

/// Packs the node's tensors into its staging memory, for one call of the transport's own collective. Null if the
/// transport has none.
std::unique_ptr<Transfer> makeLibraryTransfer(const Node& node, Transport& transport);

}  // namespace onnxfit
