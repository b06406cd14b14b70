/* onnxfit for C99, in libonnxfit_c. docs/c.md is the guide. */
#ifndef ONNXFIT_C_H
#define ONNXFIT_C_H

/* NOLINTBEGIN: this is C. */
#include <stddef.h>
#include <stdint.h>

#define ONNXFIT_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum onnxfit_status {
  ONNXFIT_OK = 0,
  ONNXFIT_BAD_INPUT = 1, /* A fault in the options, the model or the data. */
  ONNXFIT_OUT_OF_MEMORY = 2,
  ONNXFIT_FAILED = 3
} onnxfit_status;

/* Elements in row-major order. */
typedef struct onnxfit_array {
  const char* name;
  const char* dtype; /* NumPy's name, such as "float32", "int64" or "bool". */
  size_t rank;
  const int64_t* shape;
  void* data; /* onnxfit never writes to the arrays that it is given, and keeps none after the call. */
} onnxfit_array;

/* A model with its weights and its optimizer's state. One thread at a time may use it. */
typedef struct onnxfit_model onnxfit_model;

/* Why this thread's last call failed: the place, and the cure. It lasts until the thread's next call. */
ONNXFIT_EXPORT const char* onnxfit_message(void);

/* `options` is NULL, or a list of the flags of `onnxfit train` that ends in NULL, such as {"--loss=mse", NULL}. */
ONNXFIT_EXPORT onnxfit_status onnxfit_open(const char* path, const char* const* options, onnxfit_model** model);
/* The bytes of an .onnx file that has no external data. They are copied. */
ONNXFIT_EXPORT onnxfit_status onnxfit_open_memory(const void* bytes, size_t size, const char* const* options,
                                                  onnxfit_model** model);
ONNXFIT_EXPORT void onnxfit_close(onnxfit_model* model);

/* The library never prints. `listener` gets its notices and warnings, starting with those that it has held so far. */
typedef void (*onnxfit_listener)(const char* message, int is_warning, void* context);
ONNXFIT_EXPORT onnxfit_status onnxfit_listen(onnxfit_model* model, onnxfit_listener listener, void* context);

/* One optimizer step on a batch, which has the model's inputs and "labels". `loss` may be NULL. */
ONNXFIT_EXPORT onnxfit_status onnxfit_step(onnxfit_model* model, const onnxfit_array* batch, size_t count,
                                           double* loss);
/* The mean loss, without training. */
ONNXFIT_EXPORT onnxfit_status onnxfit_evaluate(onnxfit_model* model, const onnxfit_array* data, size_t count,
                                               double* loss);
/* The model's outputs, sorted by name. They last until its next prediction, or until it is closed. */
ONNXFIT_EXPORT onnxfit_status onnxfit_predict(onnxfit_model* model, const onnxfit_array* inputs, size_t count,
                                              const onnxfit_array** outputs, size_t* output_count);

ONNXFIT_EXPORT onnxfit_status onnxfit_save(onnxfit_model* model, const char* path);
/* The bytes of an .onnx file. They last until the next such call on the model, or until it is closed. */
ONNXFIT_EXPORT onnxfit_status onnxfit_save_memory(onnxfit_model* model, const void** bytes, size_t* size);

/* Operators of your own. A plugin is a shared library that defines onnxfit_operators_1, and links nothing of ours. */

#define ONNXFIT_MOST_AXES 16

/* A node's attribute: numbers, or else a text. */
typedef struct onnxfit_attribute {
  const char* name;
  size_t count;
  const double* numbers;
  const char* text;
} onnxfit_attribute;

typedef struct onnxfit_node {
  size_t attribute_count;
  const onnxfit_attribute* attributes;
  size_t input_count;
  const onnxfit_array* inputs;
  size_t output_count;
  const onnxfit_array* outputs;
} onnxfit_node;

typedef struct onnxfit_type {
  const char* dtype;
  size_t rank;
  int64_t shape[ONNXFIT_MOST_AXES];
} onnxfit_type;

/* Each function returns NULL, or a message that stays valid. Several threads may call them at once, and equal inputs
 * must give equal results. Whatever they are to write starts as zeros. */
typedef struct onnxfit_operator {
  const char* domain;
  const char* type;
  /* Sets a type for each output. The inputs have no data yet, and `outputs` of the node is NULL. */
  const char* (*infer)(const onnxfit_node* node, onnxfit_type* types);
  const char* (*forward)(const onnxfit_node* node);
  /* From a gradient for each output, writes one for each input. NULL if the operator has no gradient. */
  const char* (*backward)(const onnxfit_node* node, const onnxfit_array* output_gradients,
                          const onnxfit_array* input_gradients);
  /* Along each of this many leading axes, a slice of the outputs depends only on the same slice of the first input,
   * and on the whole of the others. 1 says that examples are independent, and ONNXFIT_MOST_AXES that all elements are.
   * The functions may then be given any slices. 0 promises nothing. */
  size_t independent_axes;
} onnxfit_operator;

ONNXFIT_EXPORT const onnxfit_operator* onnxfit_operators_1(size_t* count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
