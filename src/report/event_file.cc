#include "report/event_file.h"

#include <bit>
#include <chrono>
#include <filesystem>
#include <protozero/pbf_writer.hpp>
#include <system_error>

#include "base/error.h"

namespace onnxfit {
namespace {

// The field numbers of TensorBoard's event.proto and summary.proto.
// clang-format off
struct EventField { enum : uint32_t { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 }; };
struct SessionLogField { enum : uint32_t { kStatus = 1 }; };
struct SummaryField { enum : uint32_t { kValue = 1 }; };
struct ValueField { enum : uint32_t { kTag = 1, kSimpleValue = 2 }; };
// clang-format on

double secondsSince1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

template <class Fill>
std::string event(int64_t step, const Fill& fill) {
  std::string bytes;
  protozero::pbf_writer message(bytes);
  message.add_double(EventField::kWallTime, secondsSince1970());
  message.add_int64(EventField::kStep, step);
  fill(message);
  return bytes;
}

template <class Integer>
std::string littleEndian(Integer value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

/// The bytes, then their CRC-32C in the masked form of a TFRecord.
std::string withChecksum(const std::string& bytes) {
  constexpr uint32_t kPolynomial = 0x82f63b78;
  constexpr uint32_t kMaskOffset = 0xa282ead8;
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * kPolynomial;
  }
  return bytes + littleEndian<uint32_t>(std::rotr(~crc, 15) + kMaskOffset);
}

}  // namespace

// TensorBoard reads a folder's files in the order of their names.
EventFile::EventFile(const std::string& folder, int64_t firstStep)
    : path_(fmt::format("{}/events.out.tfevents.{:.6f}.onnxfit", folder, secondsSince1970())) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error) file_.reset(std::fopen(path_.c_str(), "wxe"));
  if (!file_) {
    reject("cannot write to the folder {}: {}. Choose another --tensorboard.", folder,
           error ? error.message() : std::generic_category().message(errno));
  }
  writeRecord(event(0, [](auto& message) { message.add_string(EventField::kFileVersion, "brain.Event:2"); }));
  writeRecord(event(firstStep, [](auto& message) {
    constexpr int32_t kStart = 1;
    protozero::pbf_writer(message, EventField::kSessionLog).add_enum(SessionLogField::kStatus, kStart);
  }));
}

void EventFile::write(int64_t step, const Scalars& scalars) {
  writeRecord(event(step, [&](auto& message) {
    protozero::pbf_writer summary(message, EventField::kSummary);
    for (const auto& [tag, number] : scalars) {
      protozero::pbf_writer value(summary, SummaryField::kValue);
      value.add_string(ValueField::kTag, tag);
      value.add_float(ValueField::kSimpleValue, static_cast<float>(number));
    }
  }));
}

void EventFile::writeRecord(const std::string& event) {
  const std::string record = withChecksum(littleEndian<uint64_t>(event.size())) + withChecksum(event);
  if (std::fwrite(record.data(), record.size(), 1, file_.get()) != 1 || std::fflush(file_.get()) != 0) {
    fail("cannot write {}: {}", path_, std::generic_category().message(errno));
  }
}

}  // namespace onnxfit
