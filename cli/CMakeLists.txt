add_executable(onnxfit_cli arguments.cc main.cc progress.cc reports.cc)
set_target_properties(onnxfit_cli PROPERTIES OUTPUT_NAME onnxfit)
target_link_libraries(onnxfit_cli PRIVATE onnxfit::onnxfit CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
# Nothing here is hot, and the header-only libraries take minutes to optimise.
target_compile_options(onnxfit_cli PRIVATE -O0)

install(TARGETS onnxfit_cli)
