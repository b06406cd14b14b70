# Defines the targets onnxfit::onnxfit and onnxfit::c.
include(${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake)
if(onnxfit_missing)
  onnxfit_describe_missing(onnxfit_NOT_FOUND_MESSAGE)
  set(onnxfit_FOUND FALSE)
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/onnxfitTargets.cmake)
