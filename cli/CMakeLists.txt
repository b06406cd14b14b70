# The Python package shares the progress bar and the reports.
add_library(onnxfit_frontend STATIC progress.cc reports.cc)
target_include_directories(onnxfit_frontend PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(onnxfit_frontend
  PUBLIC onnxfit::onnxfit fmt::fmt PRIVATE nlohmann_json::nlohmann_json)
set_target_properties(onnxfit_frontend PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
# Nothing here is hot, and the header-only libraries take minutes to optimise.
target_compile_options(onnxfit_frontend PRIVATE -O0)
onnxfit_compile_by_folder(onnxfit_frontend)

add_executable(onnxfit_cli arguments.cc main.cc signals.cc)
set_target_properties(onnxfit_cli PROPERTIES OUTPUT_NAME onnxfit)
target_link_libraries(onnxfit_cli PRIVATE onnxfit_frontend CLI11::CLI11)
target_compile_options(onnxfit_cli PRIVATE -O0)

install(TARGETS onnxfit_cli COMPONENT runtime)
