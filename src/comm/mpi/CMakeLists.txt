add_library(onnxfit_mpi MODULE transport.cc)
target_include_directories(onnxfit_mpi PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(onnxfit_mpi PRIVATE fmt::fmt MPI::MPI_CXX)
# mpi_module.cc looks for it there, beside bin/.
set_target_properties(onnxfit_mpi PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/onnxfit CXX_VISIBILITY_PRESET hidden)
install(TARGETS onnxfit_mpi DESTINATION lib/onnxfit COMPONENT runtime)

# Nothing links it, but whatever uses the library may load it.
add_dependencies(onnxfit onnxfit_mpi)
