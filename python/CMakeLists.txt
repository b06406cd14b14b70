execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

function(add_extension target folder)
  nanobind_add_module(${target} NB_SUPPRESS_WARNINGS ${ARGN} native/arrays.cc native/fork.cc native/keywords.cc
    native/listener.cc native/module.cc)
  target_link_libraries(${target} PRIVATE onnxfit_frontend)
  onnxfit_compile_by_folder(${target})
  # Another extension in the process may have other versions of the same header-only libraries.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${folder})
  add_dependencies(${target} onnxfit_cli onnxfit_c)
endfunction()

set(package ${CMAKE_CURRENT_BINARY_DIR}/onnxfit)
add_extension(onnxfit_python ${package})
# For `./dev wheel`: on the stable ABI of Python 3.10, with nanobind's own code in the package nanobind-backend.
add_extension(onnxfit_stable ${CMAKE_CURRENT_BINARY_DIR}/stable BACKEND_MODULE nanobind_backend)
set_target_properties(onnxfit_stable PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)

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
