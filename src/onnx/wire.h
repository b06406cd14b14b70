// Protocol Buffers messages as lists of fields, over protozero.
#pragma once

#include <functional>
#include <iterator>
#include <string>
#include <vector>

#include "base/file.h"

namespace onnxfit::onnx {

/// One field of a message. Asking for it in a form that its wire type cannot hold is a UserError.
struct Field {
  uint32_t number;
  uint32_t wireType;
  uint64_t varint;
  Bytes payload;  ///< Of any wire type but varint.
  Bytes whole;    ///< With its tag.

  int64_t integer() const;
  Bytes message() const;
  std::string text() const { return std::string(asText(message())); }
  /// The elements of a repeated field, packed or not.
  void appendIntegers(Ints& values) const;
  void appendFloats(std::vector<double>& values) const;
};

/// The fields of a message, for a range-based `for`. It is its own iterator, and reads each field when it gets there.
class Fields {
 public:
  explicit Fields(Bytes message) : rest_(message) {}

  Fields begin() const { return ++Fields(rest_); }
  std::default_sentinel_t end() const { return {}; }
  const Field& operator*() const { return field_; }
  Fields& operator++();
  bool operator==(std::default_sentinel_t /*end*/) const { return isAtEnd_; }

 private:
  Bytes rest_;
  Field field_{};
  bool isAtEnd_ = false;
};

inline Fields fieldsOf(Bytes message) { return Fields(message); }

using Sink = std::function<void(Bytes)>;

/// A message under construction. It refers to large payloads instead of copying them.
class Message {
 public:
  Message& integer(uint32_t number, int64_t value);
  Message& real(uint32_t number, float value);
  Message& text(uint32_t number, std::string_view value);
  Message& tensorData(uint32_t number, const Tensor& value);
  Message& message(uint32_t number, const Message& value);
  /// Appends the fields of `source`, but for those numbered in `except`.
  Message& fieldsFrom(Bytes source, std::initializer_list<uint32_t> except = {});

  size_t size() const { return size_; }
  void writeTo(const Sink& write) const;

 private:
  /// Bytes of our own, then bytes that something else keeps alive.
  struct Piece {
    std::string owned;
    Bytes borrowed;
  };

  void append(std::string_view bytes);
  void borrow(Bytes bytes);
  void appendVarint(uint64_t value);
  void beginPayload(uint32_t number, size_t size);

  std::vector<Piece> pieces_;
  size_t size_ = 0;
};

}  // namespace onnxfit::onnx
