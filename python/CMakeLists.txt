execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(onnxfit_python NB_SUPPRESS_WARNINGS native/arrays.cc native/fork.cc native/keywords.cc
  native/listener.cc native/module.cc)
target_link_libraries(onnxfit_python PRIVATE onnxfit_frontend)
onnxfit_compile_by_folder(onnxfit_python)
# Another extension in the process may have other versions of the same header-only libraries.
target_link_options(onnxfit_python PRIVATE LINKER:--exclude-libs,ALL)
set(package ${CMAKE_CURRENT_BINARY_DIR}/onnxfit)
set_target_properties(onnxfit_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
add_dependencies(onnxfit_python onnxfit_cli onnxfit_c)

if(SKBUILD)
  install(TARGETS onnxfit_python DESTINATION . COMPONENT runtime)
else()
  # Lays the package out as a wheel does, so that it can be imported from build/python.
  file(GLOB entries CONFIGURE_DEPENDS onnxfit/*)
  list(FILTER entries EXCLUDE REGEX __pycache__)
  file(MAKE_DIRECTORY ${package})
  foreach(entry ${entries} ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib)
    cmake_path(GET entry FILENAME name)
    file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
