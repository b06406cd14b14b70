#pragma once

#include <algorithm>
#include <array>

#include "backends/cpu/onednn.h"
#include "runtime/backend.h"

namespace onnxfit::cpu {

using Descriptor = dnnl::memory::desc;

/// Where a call finds its arguments: the kernel's three slots, and then these.
enum Place : size_t { kPacked = 3, kLibraryScratch, kPlaces };
using Places = std::array<std::byte*, kPlaces>;

/// oneDNN's primitives, to run one after another, on one thread's behalf.
class Calls {
 public:
  struct Argument {
    int role;
    Descriptor descriptor;
    size_t place;
  };

  void add(const dnnl::primitive& primitive, const dnnl::primitive_desc_base& description,
           std::vector<Argument> arguments) {
    arguments.push_back({DNNL_ARG_SCRATCHPAD, description.scratchpad_desc(), kLibraryScratch});
    Call& call = calls_.emplace_back(Call{primitive});
    for (const auto& [role, descriptor, place] : arguments) {
      bytes_[place] = std::max(bytes_[place], roundUp(static_cast<int64_t>(descriptor.get_size()), kAlignment));
      call.memories.emplace_back(dnnl::memory(descriptor, engine(), DNNL_MEMORY_NONE), place);
      call.arguments.push_back({role, call.memories.back().first.get()});
    }
  }

  void addReorder(const Descriptor& from, size_t fromPlace, const Descriptor& to, size_t toPlace) {
    const dnnl::reorder::primitive_desc description(engine(), from, engine(), to, withOurScratch());
    add(dnnl::reorder(description), description, {{DNNL_ARG_FROM, from, fromPlace}, {DNNL_ARG_TO, to, toPlace}});
  }

  int64_t bytesAt(size_t place) const { return bytes_[place]; }

  /// Returns false if oneDNN failed. It does not throw, so a task may call it.
  bool run(const Places& places) const {
    for (const Call& call : calls_) {
      for (const auto& [memory, place] : call.memories) {
        if (dnnl_memory_set_data_handle(memory.get(), places[place]) != dnnl_success) return false;
      }
      const auto count = static_cast<int>(call.arguments.size());
      if (dnnl_primitive_execute(call.primitive.get(), stream_.get(), count, call.arguments.data()) != dnnl_success) {
        return false;
      }
    }
    return dnnl_stream_wait(stream_.get()) == dnnl_success;
  }

 private:
  struct Call {
    dnnl::primitive primitive;
    std::vector<std::pair<dnnl::memory, size_t>> memories;
    std::vector<dnnl_exec_arg_t> arguments;
  };

  dnnl::stream stream_{engine()};
  std::vector<Call> calls_;
  std::array<int64_t, kPlaces> bytes_{};
};

}  // namespace onnxfit::cpu
