// Prints the GFLOP/s that the given number of threads reach with nothing but multiply-adds in registers.
#include <fmt/format.h>

#include <atomic>
#include <cstdlib>

#include "backends/cpu/simd/tiles.h"
#include "backends/cpu/threads.h"
#include "base/cores.h"
#include "timing.h"

int main(int argc, char** argv) {
  using namespace onnxfit;
  const int threads = argc > 1 ? static_cast<int>(std::strtol(argv[1], nullptr, 10)) : usableCores();
  const cpu::ThreadCountScope scope(threads);
  std::atomic<int64_t> operations = 0;
  const double seconds = bench::secondsFor([&] {
    cpu::parallelTasks(int64_t{threads} * 100,
                       [&](int64_t /*task*/, int /*thread*/) { operations += cpu::tileRoutines().spin(1'000'000); });
  });
  fmt::print("{:.1f}\n", static_cast<double>(operations) / seconds / 1e9);
}
