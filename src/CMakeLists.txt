file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/src/(comm/mpi|backends/cuda/module)/")
add_library(onnxfit STATIC ${sources})
add_library(onnxfit::onnxfit ALIAS onnxfit)

target_include_directories(onnxfit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
target_include_directories(onnxfit SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR} ${DNNL_INCLUDE_DIR})
target_compile_features(onnxfit PUBLIC cxx_std_20)
target_compile_definitions(onnxfit PRIVATE ONNXFIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(onnxfit PRIVATE
  fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> OpenMP::OpenMP_CXX PkgConfig::hwy PkgConfig::libzip
  PkgConfig::xxhash ${DNNL_LIBRARY} ${CMAKE_DL_LIBS})

# It also goes into a Python module, where it must not meet other libraries' symbols.
set_target_properties(onnxfit PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_precompile_headers(onnxfit PRIVATE <algorithm> <cmath> <filesystem> <functional> <map> <memory> <numeric>
  <optional> <ranges> <set> <span> <string> <unordered_map> <variant> <vector> <fmt/format.h>)

# Only the back end and the collectives' arithmetic take time at every step. The rest is built for a quick compile.
set(cold ${sources})
list(FILTER cold EXCLUDE REGEX "/src/(backends/cpu/|base/|reference/|comm/combine)")
set_source_files_properties(${cold} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

if(MPI_CXX_FOUND)
  add_subdirectory(comm/mpi)
endif()
if(ONNXFIT_CUDA_FOUND)
  add_subdirectory(backends/cuda/module)
endif()
