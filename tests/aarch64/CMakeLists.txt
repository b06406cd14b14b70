# The kernels' tests, cross-compiled for `./dev test aarch64`. To keep that short, it builds only the folders that
# they need. ARM_ROOT is a folder into which Debian's arm64 packages have been unpacked.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(onnxfit_aarch64 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
set(libraries ${ARM_ROOT}/usr/lib/aarch64-linux-gnu)
add_compile_options(-O1 -fopenmp -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi)
include_directories(${root}/src ${root}/include)
include_directories(SYSTEM ${ARM_ROOT}/usr/include)

set(sources ${root}/src/compile/passes.cc)
foreach(folder base options ir reference autodiff passes layout parallel plan comm runtime backends)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${root}/src/${folder}/*.cc)
  list(APPEND sources ${found})
endforeach()
list(FILTER sources EXCLUDE REGEX "/src/(comm/(mpi|launch|job)|backends/cuda/)")
add_library(kernels STATIC ${sources})
target_precompile_headers(kernels PRIVATE <algorithm> <cmath> <functional> <map> <memory> <numeric> <optional> <ranges>
  <set> <span> <string> <unordered_map> <variant> <vector> <fmt/format.h>)

set(tests support.cc ir_parser.cc attention_test.cc convolution_test.cc kernels_test.cc lookup_test.cc
  precision_test.cc vector_math_test.cc)
list(TRANSFORM tests PREPEND ${root}/tests/unit/)
add_executable(kernel_tests ${tests})
target_compile_options(kernel_tests PRIVATE -O0)
target_precompile_headers(kernel_tests PRIVATE <algorithm> <ranges> <fmt/format.h> <gmock/gmock.h>)
target_link_directories(kernel_tests PRIVATE ${libraries})
target_link_libraries(kernel_tests PRIVATE kernels gmock gtest gtest_main dnnl hwy fmt xxhash -fopenmp)
