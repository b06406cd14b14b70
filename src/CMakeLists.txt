file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/src/(comm/mpi|backends/cuda/module)/")
if(ONNXFIT_LINUX)
  list(FILTER sources EXCLUDE REGEX "/src/base/posix/")
else()
  list(FILTER sources EXCLUDE REGEX "/src/base/linux/")
endif()
# A folder called minimal has what stands in for the parts that such a build leaves out.
if(ONNXFIT_MINIMAL)
  list(FILTER sources EXCLUDE REGEX "/src/(data/npz|backends/cpu/bf16_matmul|backends/cuda/[a-z_]*)[.]cc")
else()
  list(FILTER sources EXCLUDE REGEX "/src/.*/minimal/")
endif()

# Only the back end, the oracle and a few loops over whole tensors take time. The rest is built for a quick compile.
set(hot ${sources})
list(FILTER hot INCLUDE REGEX "/src/(backends/cpu/|base/|reference/|comm/combine|model/grid)")
list(REMOVE_ITEM sources ${hot})
add_library(onnxfit_hot OBJECT ${hot})
add_library(onnxfit STATIC ${sources} $<TARGET_OBJECTS:onnxfit_hot>)
add_library(onnxfit::onnxfit ALIAS onnxfit)
target_compile_options(onnxfit PRIVATE $<$<CONFIG:Release>:$<IF:$<BOOL:${ONNXFIT_MINIMAL}>,-Os,-O1>>)

# Each family of kernels has its own `accepts` and `make`, and Highway includes a file once for each instruction set.
list(FILTER hot INCLUDE REGEX "/backends/cpu/")
set_source_files_properties(${hot} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

foreach(target onnxfit onnxfit_hot)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
  target_include_directories(${target} SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR} ${DNNL_INCLUDE_DIR})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_definitions(${target} PRIVATE ONNXFIT_VERSION="${PROJECT_VERSION}")
  target_link_libraries(${target} PRIVATE
    ${ONNXFIT_FMT} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> ${ONNXFIT_LIBRARIES} ${CMAKE_DL_LIBS})
  # It also goes into a Python module, where it must not meet other libraries' symbols.
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_precompile_headers(${target} PRIVATE <algorithm> <cmath> <filesystem> <functional> <map> <memory> <numeric>
    <optional> <ranges> <set> <span> <string> <unordered_map> <variant> <vector> <fmt/format.h>)
  onnxfit_compile_by_folder(${target})
endforeach()

if(MPI_CXX_FOUND)
  add_subdirectory(comm/mpi)
endif()
if(ONNXFIT_CUDA_FOUND)
  add_subdirectory(backends/cuda/module)
endif()
