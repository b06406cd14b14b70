// The operators of ai.onnx.ml that scikit-learn's pipelines put around a network or a linear model. Features run along
// the last axis. Where the specification leaves a case open, they follow ONNX Runtime.
#include <algorithm>
#include <cmath>

#include "base/checksum.h"
#include "ir/composites.h"
#include "onnx/expect.h"
#include "onnx/linear_model.h"
#include "onnx/operators/families.h"
#include "onnx/operators/formulas.h"
#include "onnx/strings.h"

namespace onnxfit::onnx {
namespace {

/// An attribute that lists floats, integers or strings.
Value listOf(const OnnxNode& node, std::string_view name) {
  const AttributeRecord& list = node.attribute(name);
  if (!list.texts.empty()) return constant(node.graph(), codesOfStrings(list.texts, {std::ssize(list.texts)}));
  if (list.reals.empty()) return constant(node.graph(), list.ints);
  return constant(node.graph(), Tensor::ofReals({DType::F32, {std::ssize(list.reals)}}, list.reals));
}

/// An attribute with one number for all features of `x`, or one for each.
Value featureAttribute(const OnnxNode& node, std::string_view name, Value x) {
  return stretchedTo(cast(listOf(node, name), x.dtype()), x.shape(), name);
}

/// A vector is one example.
Value asRows(Value x) { return x.rank() == 1 ? unsqueeze(x, 0) : x; }

Value scaler(const OnnxNode& node) {
  const Value x = isFloat(node.input(0).dtype()) ? node.input(0) : cast(node.input(0), DType::F32);
  return cast((x - featureAttribute(node, "offset", x)) * featureAttribute(node, "scale", x), DType::F32);
}

Value imputer(const OnnxNode& node) {
  const Value x = node.input(0);
  const double missingFloat = node.real("replaced_value_float", 0);
  const Value missingInteger = constant(node.graph(), Ints{node.integer("replaced_value_int64", 0)});
  if (!isFloat(x.dtype())) {
    return select(equal(cast(x, DType::I64), missingInteger), featureAttribute(node, "imputed_value_int64s", x), x);
  }
  const Value isMissing = std::isnan(missingFloat) ? isNaN(x) : equal(x, missingFloat);
  return select(isMissing, featureAttribute(node, "imputed_value_floats", x), x);
}

Value normalizer(const OnnxNode& node) {
  const Value x = cast(node.input(0), DType::F32);
  const Ints features = {wrapAxis(-1, x.rank())};
  const std::string norm = node.text("norm", "MAX");
  // Exporters put an L1 norm after every classifier's probabilities, even those that add up to 1 already.
  if (norm == "L1") return x.op() == Op::Softmax ? x : dividedByNorm(x, manhattanNorm(x, features));
  if (norm == "L2") return dividedByNorm(x, euclideanNorm(x, features));
  if (norm != "MAX") reject("norm \"{}\" is none of MAX, L1 and L2", norm);
  const Value largest = reduce(Op::ReduceMax, x, features);
  return x / select(equal(largest, 0.0), 1.0, largest);
}

Value binarizer(const OnnxNode& node) {
  const Value x = node.input(0);
  return cast(less(node.real("threshold", 0), isFloat(x.dtype()) ? x : cast(x, DType::F64)), x.dtype());
}

Value arrayFeatureExtractor(const OnnxNode& node) {
  const Value x = asRows(node.input(0));
  return gather(x, indicesBelow(flat(node.input(1)), x.dim(-1)), x.rank() - 1);
}

// Each input is cut or padded to its width.
Value featureVectorizer(const OnnxNode& node) {
  const Ints& widths = node.attribute("inputdimensions").ints;
  Values parts = node.inputs();
  if (widths.size() != parts.size()) reject("inputdimensions must have a width for each of {} inputs", parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const Value x = cast(flatten(asRows(parts[i]), 1), DType::F32);
    parts[i] = pad(sliceAxis(x, 1, 0, std::min(widths[i], x.dim(1))), {0, 0}, {1, 1}, {x.dim(0), widths[i]});
  }
  return concat(parts, 1);
}

bool takesStrings(const OnnxNode& node) { return node.item(0).strings == Item::Strings::AsCodes; }

/// For each element, whether it equals each of the keys, along a new last axis.
Value matches(Value x, Value keys) { return equal(unsqueeze(cast(x, keys.dtype()), x.rank()), keys); }

/// The position of the first match along the last axis, or that axis's size if there is none.
Value firstMatch(Value isMatch) {
  const int64_t last = isMatch.rank() - 1;
  const Value positions =
      select(isMatch, iota(isMatch.graph(), isMatch.shape(), last), static_cast<double>(isMatch.dim(last)));
  return squeeze(reduce(Op::ReduceMin, positions, {last}), last);
}

Value oneHotEncoder(const OnnxNode& node) {
  const Value categories = listOf(node, takesStrings(node) ? "cats_strings" : "cats_int64s");
  const Value isMatch = matches(node.input(0), categories);
  if (node.flag("zeros", true)) return cast(isMatch, DType::F32);
  const Value known = apply(Op::CheckIndex, {firstMatch(isMatch)},
                            {{"low", int64_t{0}}, {"high", categories.size()}, {"noun", "category"}});
  return cast(matches(known, iota(node.graph(), categories.shape(), 0)), DType::F32);
}

/// A LabelEncoder's keys or values, in whichever form it has them.
Value encoderList(const OnnxNode& node, const std::string& name) {
  if (name == "keys" && takesStrings(node)) {
    if (!node.has("keys_tensor")) return listOf(node, "keys_strings");
    const Names keys = stringsIn(node.attribute("keys_tensor").tensor.value_or(TensorRecord()));
    return constant(node.graph(), codesOfStrings(keys, {std::ssize(keys)}));
  }
  if (node.has(name + "_tensor")) return flat(constant(node.graph(), node.tensor(name + "_tensor")));
  for (const std::string& form : {name + "_int64s", name + "_floats"}) {
    if (node.has(form)) return listOf(node, form);
  }
  reject("{} that are strings are not supported. Export the model for numbers.", name);
}

Value labelEncoder(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value keys = encoderList(node, "keys");
  const Value values = withShape(encoderList(node, "values"), keys.shape(), "the values");
  node.ignore({"default_float", "default_int64", "default_string"});  // Only that of the values' type counts.
  const Value fallback = node.has("default_tensor") ? constant(node.graph(), node.tensor("default_tensor"))
                         : isFloat(values.dtype())
                             ? full(node.graph(), {DType::F32, {}}, node.real("default_float", -0.0))
                             : constant(node.graph(), Ints{node.integer("default_int64", -1)});
  Value isMatch = matches(x, keys);
  if (node.opset() >= 4 && isFloat(keys.dtype())) isMatch = isMatch | (unsqueeze(isNaN(x), x.rank()) & isNaN(keys));
  return gather(concat({values, reshape(cast(fallback, values.dtype()), {1})}, 0), firstMatch(isMatch), 0);
}

Items categoryMapper(const OnnxNode& node) {
  node.ignore({"cats_strings", "default_string", "default_int64"});
  const Value numbers = listOf(node, "cats_int64s");
  // The default string has the class number after the last.
  if (!takesStrings(node))
    return {{.tensor = firstMatch(matches(node.input(0), numbers)), .strings = Item::Strings::AsPlaces}};
  const Value keys = withShape(listOf(node, "cats_strings"), numbers.shape(), "the strings");
  const Value fallback = constant(node.graph(), Ints{node.integer("default_int64", -1)});
  return {{gather(concat({numbers, fallback}, 0), firstMatch(matches(node.input(0), keys)), 0)}};
}

// Its maps from each label to a probability hold nothing that the matrix of probabilities does not.
Value zipMap(const OnnxNode& node) {
  node.ignore({"classlabels_int64s", "classlabels_strings"});
  return node.input(0);
}

// `expandLinearModels` writes the same computation in standard operators.
Items linearModel(const OnnxNode& node) {
  using Transform = LinearModel::Transform;
  const LinearModel linear(node.record());
  for (const AttributeRecord& attribute : node.record().attributes) node.ignore({attribute.name});
  Graph& graph = node.graph();
  const Value x = withRank(asRows(cast(node.input(0), DType::F32)), 2, "X");
  const Value z = matmul(x, transposeMatrix(constant(graph, linear.coefficients))) + constant(graph, linear.intercepts);
  const Value scores = linear.isBinary ? concat({-z, z}, 1) : z;
  Value result = scores;
  if (linear.transform == Transform::Softmax) result = softmax(scores, 1);
  if (linear.transform == Transform::Logistic)
    result = linear.isBinary ? concat({1.0 - sigmoid(z), sigmoid(z)}, 1) : sigmoid(z);
  if (node.outputCount() == 1) return {{result}};
  const Value best = squeeze(argMax(scores, 1), 1);
  if (linear.integerLabels.empty()) return {{.tensor = best, .strings = Item::Strings::AsPlaces}, {result}};
  return {{gather(constant(graph, linear.integerLabels), best, 0)}, {result}};
}

}  // namespace

Operators machineLearningOperators() {
  return {
      {"ai.onnx.ml.ArrayFeatureExtractor", arrayFeatureExtractor, "p-"},
      {"ai.onnx.ml.Binarizer", binarizer, "-"},
      {"ai.onnx.ml.CategoryMapper", categoryMapper, "-"},
      {"ai.onnx.ml.FeatureVectorizer", featureVectorizer, "p"},
      {"ai.onnx.ml.Imputer", imputer, "p"},
      {"ai.onnx.ml.LabelEncoder", labelEncoder, "-"},
      {"ai.onnx.ml.LinearClassifier", linearModel},
      {"ai.onnx.ml.LinearRegressor", linearModel},
      {"ai.onnx.ml.Normalizer", normalizer},
      {"ai.onnx.ml.OneHotEncoder", oneHotEncoder, "-"},
      {"ai.onnx.ml.Scaler", scaler},
      {"ai.onnx.ml.ZipMap", zipMap, "p"},
  };
}

}  // namespace onnxfit::onnx
