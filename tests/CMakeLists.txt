find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS unit/*.cc)
if(NOT ONNXFIT_LINUX)
  list(FILTER sources EXCLUDE REGEX "cgroup_test")
endif()
add_executable(onnxfit_tests ${sources})
target_include_directories(onnxfit_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(onnxfit_tests PRIVATE onnxfit::onnxfit fmt::fmt PkgConfig::hwy GTest::gmock GTest::gtest_main)
target_compile_options(onnxfit_tests PRIVATE -O0)
target_compile_definitions(onnxfit_tests PRIVATE ONNXFIT_LINUX=$<BOOL:${ONNXFIT_LINUX}>)
# The linker keeps the first copy of each template, and the tests' own unoptimised ones would slow the library down.
target_link_options(onnxfit_tests PRIVATE LINKER:--whole-archive,$<TARGET_FILE:onnxfit>,--no-whole-archive)
onnxfit_compile_by_folder(onnxfit_tests)
add_test(NAME unit COMMAND onnxfit_tests)

if(MPI_CXX_FOUND)
  # The tests that have this many replicas, and in which each replica checks its own results.
  function(add_mpi_test ranks filter)
    add_test(NAME mpi_${ranks}
      COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:onnxfit_tests> --gtest_brief=1 --gtest_filter=${filter})
    # Open MPI keeps memory until the process ends, which is no leak of ours.
    set(environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
      OMPI_MCA_btl=self,vader ASAN_OPTIONS=detect_leaks=0)
    set_tests_properties(mpi_${ranks} PROPERTIES TIMEOUT 300 ENVIRONMENT "${environment}")
  endfunction()
  add_mpi_test(3 "*InEveryDType:*LongAndShortPieces*:*MergedOrApart:*GatherTexts*")
  add_mpi_test(4 "*ChunksWithoutPadding:*ByTheLibrary*:*OverlapAndFinish*")
endif()

# For ThreadSanitizer. Only what passes data between threads is built again, and the library supplies the rest. The
# tensor is among that because the oracle's kernels read and write the arena through it.
file(GLOB racing CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/comm/*.cc ${PROJECT_SOURCE_DIR}/src/runtime/*.cc
  ${PROJECT_SOURCE_DIR}/src/base/tensor.cc ${PROJECT_SOURCE_DIR}/src/base/workers.cc unit/model_*.cc unit/text_grower.cc)
add_executable(onnxfit_race_tests EXCLUDE_FROM_ALL ${racing} unit/support.cc unit/ir_parser.cc
  unit/comm_test.cc unit/random_models_test.cc unit/workers_test.cc)
target_include_directories(onnxfit_race_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(onnxfit_race_tests PRIVATE onnxfit::onnxfit fmt::fmt PkgConfig::hwy GTest::gmock GTest::gtest_main)
target_compile_options(onnxfit_race_tests PRIVATE -O0 -g1 -fsanitize=thread -fopenmp-simd)
# The library has a whole folder in each object, so it defines some of these again. The first definition counts.
target_link_options(onnxfit_race_tests PRIVATE -fsanitize=thread LINKER:--allow-multiple-definition)
target_precompile_headers(onnxfit_race_tests PRIVATE <algorithm> <ranges> <fmt/format.h> <gmock/gmock.h>)

if(ONNXFIT_CUDA_FOUND)
  add_subdirectory(cuda)
endif()
