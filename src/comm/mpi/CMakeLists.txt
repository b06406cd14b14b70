function(add_mpi_module name mpi)
  add_library(${name} MODULE transport.cc)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE fmt::fmt-header-only ${mpi})
  # mpi_module.cc looks for it there, beside bin/.
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/onnxfit CXX_VISIBILITY_PRESET hidden)
  install(TARGETS ${name} DESTINATION lib/onnxfit COMPONENT runtime)
  # Nothing links it, but whatever uses the library may load it.
  add_dependencies(onnxfit ${name})
endfunction()

add_mpi_module(onnxfit_mpi MPI::MPI_CXX)

# MPICH and its descendants have another binary interface than Open MPI, and may be installed beside it.
pkg_check_modules(mpich QUIET mpich)
if(mpich_FOUND)
  add_mpi_module(onnxfit_mpich ${pkgcfg_lib_mpich_mpich})
  target_include_directories(onnxfit_mpich SYSTEM PRIVATE ${mpich_INCLUDE_DIRS})
  target_compile_definitions(onnxfit_mpich PRIVATE MPICH_SKIP_MPICXX)
endif()
