#include "runtime/backend.h"

#include "comm/communicator.h"

namespace onnxfit {
namespace {

class HostExchange final : public Exchange {
 public:
  HostExchange(const Node& node, Communicator& communicator)
      : communicator_(communicator), transfer_(communicator.prepare(node)) {}

  void connect() override { transfer_->connect(); }
  void start(const KernelArguments& arguments) override {
    communicator_.start(*transfer_, arguments.tensors, arguments.scratch);
  }
  void finish() override { communicator_.finish(*transfer_); }

 private:
  Communicator& communicator_;
  std::unique_ptr<Transfer> transfer_;
};

}  // namespace

std::unique_ptr<Exchange> Backend::prepare(const KernelSpec& collective, Communicator& communicator) {
  return std::make_unique<HostExchange>(collective.node, communicator);
}

}  // namespace onnxfit
