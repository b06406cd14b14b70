/* A plugin with one operator, example.LeakyRelu.
 *
 *   cc -std=c99 -O2 -shared -fPIC leaky_relu.c -o leaky_relu.so
 *   onnxfit train model.onnx --plugin leaky_relu.so ... */
#include <onnxfit/c.h>
#include <string.h>

static float slope_of(const onnxfit_node* node) {
  return node->attribute_count == 1 ? (float)node->attributes[0].numbers[0] : 0.01F;
}

static int64_t size_of(const onnxfit_array* array) {
  int64_t size = 1;
  for (size_t axis = 0; axis < array->rank; ++axis) size *= array->shape[axis];
  return size;
}

static const char* infer(const onnxfit_node* node, onnxfit_type* types) {
  if (node->input_count != 1 || node->output_count != 1) return "it has one input and one output";
  if (strcmp(node->inputs[0].dtype, "float32") != 0) return "it takes float32";
  for (size_t i = 0; i < node->attribute_count; ++i) {
    if (strcmp(node->attributes[i].name, "alpha") != 0 || node->attributes[i].count != 1)
      return "its only attribute is the number alpha";
  }
  types[0].dtype = "float32";
  types[0].rank = node->inputs[0].rank;
  for (size_t axis = 0; axis < types[0].rank; ++axis) types[0].shape[axis] = node->inputs[0].shape[axis];
  return NULL;
}

/* to = from, times the slope where the node's input is negative. */
static const char* scale(const onnxfit_node* node, const float* from, float* to) {
  const float* x = node->inputs[0].data;
  const float slope = slope_of(node);
  for (int64_t i = 0, size = size_of(&node->inputs[0]); i < size; ++i) to[i] = x[i] < 0 ? slope * from[i] : from[i];
  return NULL;
}

static const char* forward(const onnxfit_node* node) {
  return scale(node, node->inputs[0].data, node->outputs[0].data);
}

static const char* backward(const onnxfit_node* node, const onnxfit_array* dy, const onnxfit_array* dx) {
  return scale(node, dy[0].data, dx[0].data);
}

const onnxfit_operator* onnxfit_operators_1(size_t* count) {
  static const onnxfit_operator operators[] = {{"example", "LeakyRelu", infer, forward, backward, ONNXFIT_MOST_AXES}};
  *count = sizeof operators / sizeof operators[0];
  return operators;
}
