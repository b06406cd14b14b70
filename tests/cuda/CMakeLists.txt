# Each stand-in has its library's file name, in a folder of its own under build/mock. LD_LIBRARY_PATH then chooses.
add_custom_target(onnxfit_mocks)
function(add_mock name library version)
  add_library(mock_${name} SHARED EXCLUDE_FROM_ALL mock/${name}.cc ${ARGN})
  target_include_directories(mock_${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_INCLUDE_DIR})
  target_compile_options(mock_${name} PRIVATE -O1 -Wno-deprecated-declarations)
  target_link_libraries(mock_${name} PRIVATE ${CMAKE_DL_LIBS} $<$<NOT:$<STREQUAL:${name},driver>>:mock_driver>)
  # NVIDIA's symbols have their library's name as their version.
  target_link_options(mock_${name} PRIVATE LINKER:--default-symver)
  set_target_properties(mock_${name} PROPERTIES
    OUTPUT_NAME ${library} SOVERSION ${version} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock/${name})
  add_dependencies(onnxfit_mocks mock_${name})
endfunction()

add_mock(driver cuda 1 mock/grid.cc mock/numbers.cc mock/unsupported.cc)
add_mock(nvrtc nvrtc ${CUDAToolkit_VERSION_MAJOR})
target_compile_definitions(mock_nvrtc PRIVATE
  HOST_COMPILER="${CMAKE_CXX_COMPILER}" INTRINSICS="${CMAKE_CURRENT_SOURCE_DIR}/mock/intrinsics.h")
add_mock(cublas cublasLt ${CUDAToolkit_VERSION_MAJOR})
add_mock(cudnn cudnn 9)
add_mock(deviceless_cudnn cudnn 9)
target_compile_definitions(mock_deviceless_cudnn PRIVATE REAL_CUDNN="${CUDNN_LIBRARY}")
if(TARGET onnxfit_nccl)
  add_mock(nccl nccl 2)
  target_include_directories(mock_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
endif()

add_executable(onnxfit_cuda_tests EXCLUDE_FROM_ALL kernels_test.cc ../unit/support.cc ../unit/ir_parser.cc)
target_include_directories(onnxfit_cuda_tests PRIVATE ${PROJECT_SOURCE_DIR}/src ../unit)
target_link_libraries(onnxfit_cuda_tests PRIVATE onnxfit::onnxfit fmt::fmt PkgConfig::hwy GTest::gmock GTest::gtest_main)
target_compile_options(onnxfit_cuda_tests PRIVATE -O0)
