// Einsum, as a chain of matrix products from left to right.
#include <algorithm>
#include <map>

#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

constexpr std::string_view kEllipsis = "...";

/// A value with a label for each axis: a letter's code, or ..., -2, -1 for the axes under an ellipsis.
struct Term {
  Value value;
  Ints labels;

  int64_t axisOf(int64_t label) const { return std::ranges::find(labels, label) - labels.begin(); }
  Ints axesOf(Ints some) const {
    for (int64_t& label : some) label = axisOf(label);
    return some;
  }
  Shape sizesOf(const Ints& some) const { return permuted(value.shape(), axesOf(some)); }
  Value inOrder(const Ints& order) const { return transpose(value, axesOf(order)); }
};

Ints without(Ints labels, const Ints& unwanted) {
  std::erase_if(labels, [&](int64_t label) { return contains(unwanted, label); });
  return labels;
}

Ints common(const Ints& labels, const Ints& others) { return without(labels, without(labels, others)); }

Ints parseLetters(std::string_view text) {
  const auto isLetter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  if (!std::ranges::all_of(text, isLetter)) reject("the subscripts \"{}\" are not all letters", text);
  return {text.begin(), text.end()};
}

Ints parseLabels(std::string_view text, int64_t ellipsisRank) {
  const size_t dots = text.find(kEllipsis);
  if (dots == std::string_view::npos) return parseLetters(text);
  return joined(joined(parseLetters(text.substr(0, dots)), range(-ellipsisRank, 0)),
                parseLetters(text.substr(dots + kEllipsis.size())));
}

std::vector<Term> parseOperands(std::string_view text, const Values& inputs) {
  const int64_t count = std::ranges::count(text, ',') + 1;
  if (count != std::ssize(inputs)) reject("\"{}\" names {} operands, but there are {}", text, count, inputs.size());
  std::vector<Term> terms;
  for (Value input : inputs) {
    const std::string_view own = text.substr(0, text.find(','));
    text.remove_prefix(std::min(own.size() + 1, text.size()));
    Ints labels = parseLabels(own, input.rank() - std::ssize(parseLabels(own, 0)));
    if (std::ssize(labels) != input.rank()) reject("\"{}\" does not fit the shape {}", own, toString(input.shape()));
    terms.push_back({input, std::move(labels)});
  }
  return terms;
}

/// The size of each label's axis, after broadcasting.
std::map<int64_t, int64_t> labelSizes(const std::vector<Term>& terms) {
  std::map<int64_t, int64_t> sizes;
  for (const Term& term : terms) {
    for (int64_t axis = 0; axis < term.value.rank(); ++axis) {
      const int64_t own = term.value.dim(axis);
      int64_t& size = sizes.try_emplace(term.labels[axis], 1).first->second;
      if (size == 1) size = own;
      if ((own != 1 && own != size) || own != term.value.dim(term.axisOf(term.labels[axis]))) {
        reject("axis {} of {} differs in size from another of its subscript", axis, toString(term.value.shape()));
      }
    }
  }
  return sizes;
}

/// Without an arrow, the result has the ellipsis and then the letters that occur once, in order.
Ints parseResult(std::string_view equation, const std::vector<Term>& terms) {
  Ints all;
  for (const Term& term : terms) all = joined(all, term.labels);
  std::ranges::sort(all);
  const int64_t ellipsisRank = all.empty() ? 0 : std::max<int64_t>(-all[0], 0);
  const size_t arrow = equation.find("->");
  if (arrow == std::string_view::npos) {
    Ints result = range(-ellipsisRank, 0);
    std::ranges::copy_if(all, back_inserter(result),
                         [&](int64_t label) { return label > 0 && std::ranges::count(all, label) == 1; });
    return result;
  }
  Ints result = parseLabels(equation.substr(arrow + 2), ellipsisRank);
  for (int64_t label : result) {
    if (!contains(all, label) || std::ranges::count(result, label) > 1) {
      reject("the result of \"{}\" repeats a subscript, or has one that no operand has", equation);
    }
  }
  return result;
}

/// Drops the axes of size 1, which leaves nothing to broadcast, and takes the diagonal of each repeated label.
Term distinctAxes(const Term& term) {
  Ints axes = range(0, term.value.rank());
  std::erase_if(axes, [&](int64_t axis) { return term.value.dim(axis) == 1; });
  Term tight{reshape(term.value, permuted(term.value.shape(), axes)), permuted(term.labels, axes)};
  for (int64_t second = 0; second < tight.value.rank(); ++second) {
    const int64_t first = tight.axisOf(tight.labels[second]);
    if (first == second) continue;
    const Ints others = without(range(0, tight.value.rank()), {first, second});
    const int64_t size = tight.value.dim(first);
    const Value squares = reshape(transpose(tight.value, joined(others, {first, second})),
                                  joined(permuted(tight.value.shape(), others), {size * size}));
    return distinctAxes(
        {sliceAxis(squares, std::ssize(others), 0, size, size + 1), permuted(tight.labels, joined(others, {first}))});
  }
  return tight;
}

Term sumAllBut(const Term& term, const Ints& needed) {
  const Ints kept = common(term.labels, needed);
  return {reshape(sum(term.value, term.axesOf(without(term.labels, needed))), term.sizesOf(kept)), kept};
}

/// The product of two terms, summed over the labels that are not `needed` later.
Term contract(Term a, Term b, const Ints& needed) {
  a = sumAllBut(a, joined(b.labels, needed));
  b = sumAllBut(b, joined(a.labels, needed));
  const Ints batch = common(common(a.labels, b.labels), needed);
  const Ints inner = without(a.labels, needed);
  const Ints rows = without(a.labels, b.labels);
  const Ints columns = without(b.labels, a.labels);
  const auto asMatrices = [&](const Term& term, const Ints& down, const Ints& across) {
    return reshape(term.inOrder(joined(joined(batch, down), across)),
                   joined(term.sizesOf(batch), {elementCount(term.sizesOf(down)), elementCount(term.sizesOf(across))}));
  };
  const Value left = asMatrices(a, rows, inner);
  const Value right = asMatrices(b, inner, columns);
  const Value product = inner.empty() ? left * right : matmul(left, right);
  return {reshape(product, joined(a.sizesOf(joined(batch, rows)), b.sizesOf(columns))),
          joined(joined(batch, rows), columns)};
}

Value einsum(const OnnxNode& node) {
  std::string equation = node.text(node.attribute("equation").name, "");
  std::erase(equation, ' ');
  const std::vector<Term> terms = parseOperands(equation.substr(0, equation.find("->")), node.inputs());
  const std::map<int64_t, int64_t> sizes = labelSizes(terms);
  const Ints wanted = parseResult(equation, terms);

  Term result = distinctAxes(terms[0]);
  for (size_t i = 1; i < terms.size(); ++i) {
    Ints needed = wanted;
    for (size_t later = i + 1; later < terms.size(); ++later) needed = joined(needed, terms[later].labels);
    result = contract(result, distinctAxes(terms[i]), needed);
  }
  result = sumAllBut(result, wanted);
  Shape shape;
  for (int64_t label : wanted) shape.push_back(sizes.at(label));
  return reshape(result.inOrder(common(wanted, result.labels)), shape);
}

}  // namespace

Operators einsumOperators() { return {{"Einsum", einsum, "w"}}; }

}  // namespace onnxfit::onnx
