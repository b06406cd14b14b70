# Installs what `find_package(onnxfit)` needs. The Python package takes only the component `runtime`.
include(CMakePackageConfigHelpers)

install(TARGETS onnxfit EXPORT onnxfitTargets ARCHIVE DESTINATION lib COMPONENT development INCLUDES DESTINATION include)
install(TARGETS onnxfit_c EXPORT onnxfitTargets LIBRARY DESTINATION lib COMPONENT development INCLUDES DESTINATION include)
install(DIRECTORY include/onnxfit DESTINATION include COMPONENT development)
install(EXPORT onnxfitTargets NAMESPACE onnxfit:: DESTINATION lib/cmake/onnxfit COMPONENT development)
write_basic_package_version_file(onnxfitConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/onnxfitConfig.cmake cmake/Libraries.cmake ${PROJECT_BINARY_DIR}/onnxfitConfigVersion.cmake
  DESTINATION lib/cmake/onnxfit COMPONENT development)
