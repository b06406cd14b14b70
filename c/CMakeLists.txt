add_library(onnxfit_c SHARED interface.cc)
target_include_directories(onnxfit_c
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(onnxfit_c PRIVATE onnxfit ${ONNXFIT_FMT})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(onnxfit_c PRIVATE LINKER:--version-script=${exports},--no-undefined,--gc-sections,--as-needed)
# modules.cc looks for the CUDA modules in onnxfit/, beside it.
set_target_properties(onnxfit_c PROPERTIES SOVERSION 1 LINK_DEPENDS ${exports} EXPORT_NAME c
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib CXX_VISIBILITY_PRESET hidden)
