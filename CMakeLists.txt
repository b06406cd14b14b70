cmake_minimum_required(VERSION 3.25)
project(onnxfit VERSION 0.1.0 DESCRIPTION "Trains ONNX models" LANGUAGES CXX)

option(ONNXFIT_TESTS "Build the C++ tests" OFF)
option(ONNXFIT_CUDA "Build the CUDA modules, if the toolkit is there" ON)
option(ONNXFIT_LINUX "Use cgroups, affinity and /proc, and not only POSIX" ${LINUX})
option(ONNXFIT_MINIMAL "Build only the C library, without oneDNN, libzip, MPI and CUDA" OFF)
option(ONNXFIT_PYTHON "Build the Python package" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these allowances, ccache skips every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

# Designated initializers leave fields at their defaults on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
# `omp simd` is only a hint on loops of which some cannot be vectorised.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)

# A unity build: each folder is one translation unit, since most of a file's time goes to templates that its neighbours
# instantiate too. So file-local names must be unique within a folder.
function(onnxfit_compile_by_folder target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE folder)
    cmake_path(REMOVE_FILENAME folder)
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

include(cmake/Dependencies.cmake)

add_subdirectory(src)
add_subdirectory(c)
if(ONNXFIT_MINIMAL)
  install(TARGETS onnxfit_c)
  install(FILES include/onnxfit/c.h DESTINATION include/onnxfit)
  return()
endif()
add_subdirectory(cli)
add_subdirectory(bench)
if(ONNXFIT_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/Package.cmake)
if(ONNXFIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
