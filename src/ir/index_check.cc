#include "ir/index_check.h"

#include "base/error.h"

namespace onnxfit {

IndexCheck::IndexCheck(const Node& node)
    : low_(node.attributes.integer("low")),
      high_(node.attributes.integer("high")),
      noun_(node.attributes.text("noun")),
      origin_(node.origin) {
  if (node.attributes.has("except")) except_ = node.attributes.integer("except");
}

std::string IndexCheck::complaint(int64_t index) const {
  if (noun_ == "label") {
    return fmt::format("label {} is outside the model's {} classes. Labels run from 0 to {}{}.", index, high_,
                       high_ - 1, except_ ? fmt::format(", and {} marks one to ignore", *except_) : "");
  }
  if (noun_ == "category") {
    return fmt::format(
        "a value is none of the {} categories of {}. Correct the data, or export an encoder that ignores unknown "
        "values.",
        high_, origin_);
  }
  if (noun_ != "index") return fmt::format("{} {} is outside [{}, {}] in {}.", noun_, index, low_, high_ - 1, origin_);
  return fmt::format("index {} is outside the {} rows of {}. Was the data prepared for another model?", index, high_,
                     origin_);
}

void IndexCheck::check(int64_t index) const {
  if (!accepts(index)) reject("{}", complaint(index));
}

}  // namespace onnxfit
