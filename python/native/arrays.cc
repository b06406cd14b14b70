#include "arrays.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "gil.h"

namespace onnxfit::python {
namespace {

using Code = nb::dlpack::dtype_code;
using Contiguous = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

/// A dtype's name is one of these and its bits, but for bool.
constexpr std::array<std::pair<std::string_view, Code>, 5> kKinds = {
    {{"float", Code::Float}, {"int", Code::Int}, {"uint", Code::UInt}, {"bfloat", Code::Bfloat}, {"bool", Code::Bool}}};

std::string nameOf(nb::dlpack::dtype dtype) {
  const auto kind = std::ranges::find_if(kKinds, [&](const auto& entry) { return entry.second == Code{dtype.code}; });
  if (kind == kKinds.end()) return Code{dtype.code} == Code::Complex ? "complex" : "unknown";
  return std::string(kind->first) + (kind->second == Code::Bool ? "" : std::to_string(dtype.bits));
}

nb::dlpack::dtype dtypeNamed(const std::string& name) {
  const auto kind = std::ranges::find_if(kKinds, [&](const auto& entry) { return name.starts_with(entry.first); });
  const int bits = kind->second == Code::Bool ? 8 : std::stoi(name.substr(kind->first.size()));
  return {static_cast<uint8_t>(kind->second), static_cast<uint8_t>(bits), 1};
}

/// Lets a Python object be dropped without the GIL.
template <class Object>
std::shared_ptr<Object> shared(Object object) {
  return {new Object(std::move(object)), [](Object* dropped) { withGil([&] { delete dropped; }); }};
}

/// PyTorch's `numpy` shares a tensor's memory too, in a fraction of the time that its DLPack takes.
nb::object quickestView(nb::handle value) {
  if (nb::hasattr(value, "__array_interface__")) return nb::borrow(value);
  if (PyObject* view = PyObject_CallMethod(value.ptr(), "numpy", nullptr)) return nb::steal(view);
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
  return nb::borrow(value);
}

Array toArray(nb::handle name, nb::handle value) {
  const auto array = shared(Contiguous());
  bool holdsStrings = false;
  if (!nb::try_cast(quickestView(value), *array, /*convert=*/false)) {
    const nb::object plain = nb::module_::import_("onnxfit._data").attr("as_contiguous")(name, value);
    // One that is not numeric is a fault only if the model asks for it.
    if (!nb::try_cast(plain, *array, /*convert=*/false)) return {.dtype = nb::str("{0.dtype}").format(plain).c_str()};
    holdsStrings = nb::hasattr(plain, "stands_for_strings");
  }
  return {holdsStrings ? kCodesOfStrings : nameOf(array->dtype()),
          {array->shape_ptr(), array->shape_ptr() + array->ndim()},
          {array, array->data()}};
}

std::optional<Arrays> nextOf(nb::handle iterator) {
  const nb::object batch = nb::steal(PyIter_Next(iterator.ptr()));
  if (batch.is_valid()) return toArrays(nb::cast<nb::dict>(batch));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return std::nullopt;
}

Catalog toCatalog(const std::string& path, nb::handle given) {
  const auto call = [catalog = shared(nb::borrow(given))](const char* method, const Catalog::Request& request) {
    return catalog->attr(method)(request.examples, request.epoch, request.needsInputs);
  };
  const auto make = [=](const Catalog::Request& request) {
    return asArrayFile(path, withGil([&] { return toArrays(nb::cast<nb::dict>(call("make", request))); }));
  };
  return {.sample = asArrayFile(path, toArrays(nb::cast<nb::dict>(given.attr("sample")()))),
          .size = nb::cast<int64_t>(given.attr("size")),
          .fingerprint = nb::cast<std::string>(given.attr("fingerprint")),
          .variation = nb::cast<std::string>(given.attr("variation")),
          .make = make,
          .expect = [=](const Catalog::Request& request) { withGil([&] { call("expect", request); }); }};
}

}  // namespace

Arrays toArrays(const nb::dict& arrays) {
  Arrays converted;
  for (const auto& [name, value] : arrays) {
    if (!nb::isinstance<nb::str>(name)) throw nb::type_error("the names of arrays must be strings");
    converted[nb::cast<std::string>(name)] = toArray(name, value);
  }
  return converted;
}

Data toData(nb::handle data) {
  if (nb::isinstance<nb::bytes>(data)) return toString(nb::borrow<nb::bytes>(data));
  if (nb::isinstance<nb::dict>(data)) return toArrays(nb::borrow<nb::dict>(data));
  const auto start = [start = shared<nb::object>(data[0])] {
    const auto iterator = withGil([&] { return shared((*start)()); });
    return [iterator] { return withGil([&] { return nextOf(*iterator); }); };
  };
  return Batches{start, nb::cast<std::optional<int64_t>>(data[1])};
}

Opener toOpener(const nb::dict& catalogs) {
  std::map<std::string, Catalog> known;
  for (const auto& [key, catalog] : catalogs) {
    const std::string path = toString(nb::cast<nb::bytes>(key));
    known.emplace(path, toCatalog(path, catalog));
  }
  return [known](const std::string& path) {
    return known.contains(path) ? Source(known.at(path)) : ArrayFile::read(path);
  };
}

nb::dict fromArrays(const Arrays& arrays) {
  nb::dict converted;
  for (const auto& [name, array] : arrays) {
    const std::vector<size_t> shape(array.shape.begin(), array.shape.end());
    const nb::capsule owner(new Array(array), [](void* kept) noexcept { delete static_cast<Array*>(kept); });
    converted[fromString(name)] = nb::ndarray<nb::numpy>(const_cast<void*>(array.data.get()), shape.size(),
                                                         shape.data(), owner, nullptr, dtypeNamed(array.dtype));
  }
  return converted;
}

nb::object fromString(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

}  // namespace onnxfit::python
