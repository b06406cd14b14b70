/* Tunes a model on samples that it makes up, without touching a file but the model's.
 *
 *   cc -std=c99 learn.c -lonnxfit_c -o learn && ./learn model.onnx tuned.onnx
 *
 * The model maps "x", of four floats, to one number. It learns x0 - 2 x3 + 1. */
#include <onnxfit/c.h>
#include <stdio.h>
#include <stdlib.h>

enum { SAMPLES = 32, FEATURES = 4, STEPS = 400, MOST_BYTES = 1 << 24 };

static void check(onnxfit_status status) {
  if (status == ONNXFIT_OK) return;
  fprintf(stderr, "error: %s\n", onnxfit_message());
  exit((int)status);
}

static void show(const char* message, int is_warning, void* stream) {
  fprintf(stream, "%s%s\n", is_warning ? "warning: " : "", message);
}

int main(int count, char** words) {
  static char bytes[MOST_BYTES];
  FILE* file = count == 3 ? fopen(words[1], "rb") : NULL;
  if (file == NULL) return fputs("usage: learn MODEL.onnx TUNED.onnx\n", stderr), 2;
  const size_t size = fread(bytes, 1, sizeof bytes, file);
  fclose(file);

  const char* options[] = {"--loss=mse", "--lr=0.03", "--threads=1", NULL};
  onnxfit_model* model = NULL;
  check(onnxfit_open_memory(bytes, size, options, &model));
  check(onnxfit_listen(model, show, stderr));

  float x[SAMPLES][FEATURES], y[SAMPLES];
  const int64_t x_shape[] = {SAMPLES, FEATURES}, y_shape[] = {SAMPLES, 1};
  const onnxfit_array batch[] = {{"x", "float32", 2, x_shape, x}, {"labels", "float32", 2, y_shape, y}};
  for (int step = 1; step <= STEPS; ++step) {
    for (int i = 0; i < SAMPLES; ++i) {
      for (int j = 0; j < FEATURES; ++j) x[i][j] = (float)rand() / (float)RAND_MAX - 0.5F;
      y[i] = x[i][0] - 2 * x[i][3] + 1;
    }
    double loss = 0;
    check(onnxfit_step(model, batch, 2, &loss));
    if (step % 100 == 0) printf("step %d: loss %g\n", step, loss);
  }

  const onnxfit_array* outputs = NULL;
  size_t output_count = 0;
  check(onnxfit_predict(model, batch, 1, &outputs, &output_count));
  printf("%s is %g, and should be %g\n", outputs[0].name, *(const float*)outputs[0].data, y[0]);
  check(onnxfit_save(model, words[2]));
  onnxfit_close(model);
  return 0;
}
