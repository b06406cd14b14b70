// The operators of plugins, which run on the calling thread.
#include "backends/cpu/kernels.h"
#include "ir/plugin.h"

namespace onnxfit::cpu {
namespace {

bool accepts(const Node& node) { return node.op == Op::Custom || node.op == Op::CustomGrad; }

std::unique_ptr<Kernel> make(const KernelSpec& spec, int /*threads*/) {
  return kernelFrom([call = std::make_shared<PluginCall>(spec.node)](const KernelArguments& arguments) {
    call->run(arguments.tensors);
  });
}

}  // namespace

const KernelFamily kCustomKernels = {accepts, make, everySlot<Form::RowMajor>};

}  // namespace onnxfit::cpu
