include(${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake)

# These are only needed to build onnxfit itself.
find_package(nlohmann_json QUIET)
onnxfit_need(nlohmann_json_FOUND nlohmann-json3-dev)
find_package(CLI11 QUIET)
onnxfit_need(CLI11_FOUND libcli11-dev)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp)
onnxfit_need(PROTOZERO_INCLUDE_DIR libprotozero-dev)
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp)
onnxfit_need(DNNL_INCLUDE_DIR libdnnl-dev)
if(ONNXFIT_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
  onnxfit_need(Python_FOUND python3-dev)
endif()

if(onnxfit_missing)
  onnxfit_describe_missing(complaint)
  message(FATAL_ERROR "${complaint}")
endif()

# Without MPI, replicas can only be threads of one process.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)

# Without these, `--device cuda` says that its module is missing. Without NCCL, it works on one GPU.
set(ONNXFIT_CUDA_FOUND OFF)
if(ONNXFIT_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(ONNXFIT_CUDA AND TARGET CUDA::cuda_driver AND TARGET CUDA::nvrtc AND TARGET CUDA::cublasLt)
  find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
  if(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY)
    set(ONNXFIT_CUDA_FOUND ON)
  endif()
endif()
