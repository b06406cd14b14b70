// The C interface: a Model behind status codes. No exception leaves this file.
#include <algorithm>
#include <span>

#include "base/error.h"
#include "onnxfit/c.h"
#include "onnxfit/model.h"
#include "options/table.h"

struct onnxfit_model {  // NOLINT(readability-identifier-naming)
  void tell(const std::string& message, bool isWarning) {
    constexpr size_t kMostHeld = 256;
    if (listener != nullptr) return listener(message.c_str(), isWarning ? 1 : 0, context);
    if (held.size() < kMostHeld) held.emplace_back(message, isWarning);
  }

  onnxfit_listener listener = nullptr;
  void* context = nullptr;
  std::vector<std::pair<std::string, bool>> held;
  std::optional<onnxfit::Model> model;
  onnxfit::Arrays prediction;
  std::vector<onnxfit_array> outputs;
  std::vector<std::byte> saved;
};

namespace onnxfit {
namespace {

thread_local std::string lastMessage;

template <class Work>
onnxfit_status guarded(const Work& work) noexcept {
  lastMessage.clear();
  try {
    try {
      work();
      return ONNXFIT_OK;
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      lastMessage = error.what();
      return dynamic_cast<const UserError*>(&error) != nullptr ? ONNXFIT_BAD_INPUT : ONNXFIT_FAILED;
    }
  } catch (...) {
    lastMessage = "out of memory";  // Short enough to need none.
    return ONNXFIT_OUT_OF_MEMORY;
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) reject("`{}` is NULL", name);
  return pointer;
}

Model& modelOf(onnxfit_model* handle) { return given(handle, "model")->model.value(); }

TrainOptions parseFlags(const char* const* flags) {
  TrainOptions options;
  const Options rows = optionsOf(options);
  for (; flags != nullptr && *flags != nullptr; ++flags) {
    const std::string text = *flags;
    const size_t equals = text.find('=');
    const auto row = std::ranges::find(rows, text.substr(0, equals), &Option::flag);
    if (row == rows.end() || (equals == std::string::npos && !row->placeholder.empty()))
      reject("\"{}\" is not an option. Give each as one string, such as \"--lr=0.01\".", text);
    row->parse(equals == std::string::npos ? "true" : text.substr(equals + 1));
  }
  return options;
}

template <class Source>
void openModel(const Source& source, const char* const* flags, onnxfit_model*& result) {
  auto handle = std::make_unique<onnxfit_model>();
  Observer observer;
  observer.notice = [own = handle.get()](const std::string& message) { own->tell(message, false); };
  observer.warning = [own = handle.get()](const std::string& message) { own->tell(message, true); };
  handle->model.emplace(source, parseFlags(flags), observer);
  result = handle.release();
}

Arrays viewsOf(const onnxfit_array* arrays, size_t count) {
  Arrays views;
  for (const auto& [name, dtype, rank, shape, data] : std::span(given(arrays, "arrays"), count)) {
    Array view{given(dtype, "dtype"), {shape, (rank > 0 ? given(shape, "shape") : shape) + rank}};
    view.data = {std::shared_ptr<void>(), data};
    if (!views.emplace(given(name, "name"), view).second) reject("two arrays are called \"{}\"", name);
  }
  return views;
}

}  // namespace
}  // namespace onnxfit

using onnxfit::given;
using onnxfit::guarded;
using onnxfit::modelOf;
using onnxfit::viewsOf;

// NOLINTBEGIN(readability-identifier-naming)
const char* onnxfit_message() { return onnxfit::lastMessage.c_str(); }

onnxfit_status onnxfit_open(const char* path, const char* const* options, onnxfit_model** model) {
  return guarded([&] {
    *given(model, "model") = nullptr;
    onnxfit::openModel(std::string(given(path, "path")), options, *model);
  });
}

onnxfit_status onnxfit_open_memory(const void* bytes, size_t size, const char* const* options, onnxfit_model** model) {
  return guarded([&] {
    *given(model, "model") = nullptr;
    onnxfit::openModel(std::span(static_cast<const std::byte*>(given(bytes, "bytes")), size), options, *model);
  });
}

void onnxfit_close(onnxfit_model* model) { delete model; }

onnxfit_status onnxfit_listen(onnxfit_model* model, onnxfit_listener listener, void* context) {
  return guarded([&] {
    given(model, "model")->listener = listener;
    model->context = context;
    for (const auto& [message, isWarning] : std::exchange(model->held, {})) model->tell(message, isWarning);
  });
}

onnxfit_status onnxfit_step(onnxfit_model* model, const onnxfit_array* batch, size_t count, double* loss) {
  return guarded([&] {
    const double found = modelOf(model).step(viewsOf(batch, count)).loss;
    if (loss != nullptr) *loss = found;
  });
}

onnxfit_status onnxfit_evaluate(onnxfit_model* model, const onnxfit_array* data, size_t count, double* loss) {
  return guarded([&] { *given(loss, "loss") = modelOf(model).evaluate(viewsOf(data, count)).loss; });
}

onnxfit_status onnxfit_predict(onnxfit_model* model, const onnxfit_array* inputs, size_t count,
                               const onnxfit_array** outputs, size_t* output_count) {
  return guarded([&] {
    *given(outputs, "outputs") = nullptr;
    *given(output_count, "output_count") = 0;
    onnxfit::Arrays prediction = modelOf(model).predict(viewsOf(inputs, count));
    model->outputs.clear();
    model->prediction = std::move(prediction);
    for (const auto& [name, array] : model->prediction) {
      model->outputs.push_back({name.c_str(), array.dtype.c_str(), array.shape.size(), array.shape.data(),
                                const_cast<void*>(array.data.get())});
    }
    *outputs = model->outputs.data();
    *output_count = model->outputs.size();
  });
}

onnxfit_status onnxfit_save(onnxfit_model* model, const char* path) {
  return guarded([&] { modelOf(model).save(given(path, "path")); });
}

onnxfit_status onnxfit_save_memory(onnxfit_model* model, const void** bytes, size_t* size) {
  return guarded([&] {
    *given(bytes, "bytes") = nullptr;
    *given(size, "size") = 0;
    std::vector<std::byte> saved = modelOf(model).saveToMemory();
    model->saved = std::move(saved);
    *bytes = model->saved.data();
    *size = model->saved.size();
  });
}
// NOLINTEND(readability-identifier-naming)
