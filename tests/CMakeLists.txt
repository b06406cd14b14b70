find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS unit/*.cc)
add_executable(onnxfit_tests ${sources})
target_include_directories(onnxfit_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(onnxfit_tests PRIVATE onnxfit::onnxfit fmt::fmt PkgConfig::hwy GTest::gmock GTest::gtest_main)
target_compile_options(onnxfit_tests PRIVATE -O0)
add_test(NAME unit COMMAND onnxfit_tests)
