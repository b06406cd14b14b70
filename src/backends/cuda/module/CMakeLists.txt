# First the places where pip puts NVIDIA's libraries, beside the package.
set(search_path cu${CUDAToolkit_VERSION_MAJOR} cuda_nvrtc cublas cudnn nccl)
list(TRANSFORM search_path REPLACE "(.+)" "$ORIGIN/../../../nvidia/\\1/lib")
list(APPEND search_path ${CUDAToolkit_LIBRARY_DIR})

# modules.cc looks for them in lib/onnxfit, beside bin/.
function(add_cuda_module name)
  add_library(${name} MODULE ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(${name} PRIVATE fmt::fmt-header-only ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE LINKER:--no-undefined LINKER:--as-needed)
  # A replayed step runs none of this code.
  target_compile_options(${name} PRIVATE -O0)
  # The toolkit's stub of the driver must not be on the module's search path.
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/onnxfit CXX_VISIBILITY_PRESET hidden
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${search_path}")
  onnxfit_compile_by_folder(${name})
  install(TARGETS ${name} DESTINATION lib/onnxfit COMPONENT runtime)
  add_dependencies(onnxfit ${name})
endfunction()

add_cuda_module(onnxfit_cuda cublas.cc cudnn.cc driver.cc nvrtc.cc)
# cuDNN 9 has a newer way to name the device, which its first releases lack.
target_compile_options(onnxfit_cuda PRIVATE -Wno-deprecated-declarations)
target_include_directories(onnxfit_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_link_libraries(onnxfit_cuda PRIVATE CUDA::cuda_driver CUDA::nvrtc CUDA::cublasLt ${CUDNN_LIBRARY})

if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  add_cuda_module(onnxfit_nccl nccl.cc)
  target_include_directories(onnxfit_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(onnxfit_nccl PRIVATE ${NCCL_LIBRARY})
endif()
