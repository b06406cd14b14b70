# The libFuzzer targets of `./dev test fuzz`. To keep the build short, it takes only the folders that they need.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_CXX_COMPILER clang++-14)
project(onnxfit_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
add_compile_options(-O1 -gline-tables-only -Wall -Wextra -Wno-missing-field-initializers
  -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all)
add_compile_definitions(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION _GLIBCXX_ASSERTIONS)
add_link_options(-fuse-ld=lld-14 -fsanitize=fuzzer,address,undefined LINKER:--wrap=mmap,--wrap=munmap,--wrap=fsync)
include_directories(${root}/src ${root}/include)

foreach(folder base options ir reference onnx model data checkpoint)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${root}/src/${folder}/*.cc)
  list(APPEND sources ${found})
endforeach()
# support.cc has a checksum that every input passes. No target reaches the others.
list(FILTER sources EXCLUDE REGEX "/src/(base/checksum.cc$|base/posix/|data/minimal/)")
list(FILTER sources EXCLUDE REGEX "/(printer|dataset|order|ragged|save|batch|batcher|loader|import|inputs|adaptation).cc$")
add_library(readers STATIC ${sources} support.cc)
target_precompile_headers(readers PRIVATE <algorithm> <cmath> <filesystem> <functional> <map> <memory> <numeric>
  <optional> <ranges> <set> <span> <string> <unordered_map> <variant> <vector> <fmt/format.h>)
target_link_libraries(readers PUBLIC fmt zip xxhash)

add_library(mutator OBJECT mutator.cc)
foreach(target onnx import npz safetensors checkpoint)
  add_executable(fuzz_${target} ${target}.cc)
  target_link_libraries(fuzz_${target} PRIVATE readers)
endforeach()
target_link_libraries(fuzz_onnx PRIVATE mutator)
target_link_libraries(fuzz_import PRIVATE mutator)
