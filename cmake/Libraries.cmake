# What a program that links onnxfit must link too. The installed package reads this file as well.
# It lists what is missing in `onnxfit_missing`, by the names of Debian's packages.
set(onnxfit_missing "")
macro(onnxfit_need found package)
  if(NOT ${found})
    list(APPEND onnxfit_missing ${package})
  endif()
endmacro()

find_package(fmt QUIET)
onnxfit_need(fmt_FOUND libfmt-dev)
find_package(OpenMP QUIET COMPONENTS CXX)
onnxfit_need(OpenMP_CXX_FOUND libomp-dev)
find_package(PkgConfig QUIET)
onnxfit_need(PKG_CONFIG_FOUND pkg-config)

# Debian's CMake packages for these ask for tools and libraries that we do not use, so they are found by other means.
if(PKG_CONFIG_FOUND)
  pkg_check_modules(libzip QUIET IMPORTED_TARGET libzip)
  pkg_check_modules(hwy QUIET IMPORTED_TARGET libhwy)
  pkg_check_modules(xxhash QUIET IMPORTED_TARGET libxxhash)
endif()
onnxfit_need(libzip_FOUND libzip-dev)
onnxfit_need(hwy_FOUND libhwy-dev)
onnxfit_need(xxhash_FOUND libxxhash-dev)
find_library(DNNL_LIBRARY dnnl)
onnxfit_need(DNNL_LIBRARY libdnnl-dev)

# Sets `variable` to a message that says how to install what is missing.
function(onnxfit_describe_missing variable)
  list(REMOVE_DUPLICATES onnxfit_missing)
  list(JOIN onnxfit_missing " " packages)
  set(${variable} "onnxfit lacks some system packages. On Debian or Ubuntu, run\n  sudo apt-get install ${packages}\n"
    PARENT_SCOPE)
endfunction()
