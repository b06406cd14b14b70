# The stages of `./dev test portable`, which sources this file. Each builds in build/portable, and tests what it built.

portable=$root/build/portable
# Warnings are not errors here, since each new compiler has new false alarms.
portable_flags=(-G Ninja --log-level=WARNING -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" -DONNXFIT_TESTS=ON
  -DONNXFIT_CUDA=OFF -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON)

# test_command STAGE ONE_IN [RUNNER...]: a sample of the command's tests, of those that need no launcher.
test_command() {
  local folder=$portable/$1 sample=$2
  printf '#!/bin/bash\nexec %s "$@"\n' "$(printf '%q ' "${@:3}" "$folder/bin/onnxfit")" >"$folder/bin/run"
  chmod +x "$folder/bin/run"
  ONNXFIT=$folder/bin/run build/venv/bin/python -m pytest -n "$(nproc)" --one-in "$sample" tests/operators \
    tests/cli/test_{training,optimizers,losses,heads,lora,loops,quantised,quantisation_aware,rows,data}.py
}

# with_conda_forge STAGE COMPILER [CMAKE OPTION...]
with_conda_forge() {
  local environment=$portable/conda
  [[ -d $environment ]] || micromamba create -y -q -p "$environment" -c conda-forge gxx clangxx llvm-openmp onednn \
    libhwy fmt cli11 nlohmann_json libzip xxhash gtest gmock cmake ninja pkg-config >/dev/null
  # conda-forge has no protozero, which is only headers. The system's other headers must stay out of sight.
  mkdir -p "$portable/protozero" && ln -sfn /usr/include/protozero "$portable/protozero/protozero"
  PKG_CONFIG_PATH=$environment/lib/pkgconfig "$environment/bin/cmake" -B "$portable/$1" "${portable_flags[@]}" "${@:3}" \
    -DCMAKE_CXX_COMPILER="$environment/bin/$2" -DCMAKE_PREFIX_PATH="$environment" \
    -DPROTOZERO_INCLUDE_DIR="$portable/protozero" -DCMAKE_CXX_SCAN_FOR_MODULES=OFF >/dev/null
  "$environment/bin/$2" --version | head -1
  "$environment/bin/cmake" --build "$portable/$1" --parallel "$(nproc)" --target onnxfit_cli onnxfit_tests
  "$portable/$1/bin/onnxfit_tests" --gtest_brief=1
  test_command "$1" 10
}

portable_gcc() { with_conda_forge gcc g++; }

# Also with the fallback for systems other than Linux.
portable_clang() { with_conda_forge clang clang++ -DONNXFIT_LINUX=OFF; }

# Debian's current release, in a chroot. This needs root.
portable_debian() {
  local system=$portable/debian-root
  if [[ ! -e $system/ready ]]; then
    need_packages debootstrap
    rm -rf "$system"
    # shellcheck disable=SC2016
    debootstrap --variant=minbase stable "$system" "$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -1)" >/dev/null
    chroot "$system" sh -c "apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
      --no-install-recommends g++ cmake ninja-build pkg-config ${libraries[*]}" >/dev/null
    touch "$system/ready"
  fi
  mkdir -p "$system$root"
  # shellcheck disable=SC2016
  local inside=(unshare -m sh -c 'mount --bind "$1" "$0$1" && mount --bind /tmp "$0/tmp" && mount --rbind /proc "$0/proc" &&
    mount --rbind /dev "$0/dev" && shift && exec chroot "$0" env -C "$PWD" "$@"' "$system" "$root")
  "${inside[@]}" g++ --version | head -1
  "${inside[@]}" cmake -B "$portable/debian" "${portable_flags[@]}" -DCMAKE_CXX_SCAN_FOR_MODULES=OFF >/dev/null
  "${inside[@]}" cmake --build "$portable/debian" --parallel "$(nproc)" --target onnxfit_cli onnxfit_tests
  "${inside[@]}" "$portable/debian/bin/onnxfit_tests" --gtest_brief=1
  test_command debian 10 "${inside[@]}"
}

# Unpacks Debian's arm64 libraries into a folder, with package lists of its own, so that the system's stay as they are.
need_arm_libraries() {
  local folder=$1 archive
  [[ -e $folder/unpacked ]] && return
  say "unpacking arm64 libraries into $folder"
  mkdir -p "$folder/lists/partial"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State::Lists=$folder/lists"
    -o Dir::State::status=/dev/null -o "Dir::Cache=$folder")
  "${apt[@]}" update
  (cd "$folder" && "${apt[@]}" download libdnnl-dev libdnnl2 ocl-icd-libopencl1 libhwy-dev libhwy1 libfmt-dev libfmt9 \
    libxxhash-dev libxxhash0 libgtest-dev libgmock-dev libzip-dev libzip4 zlib1g zlib1g-dev libbz2-1.0 libssl3)
  for archive in "$folder"/*.deb; do dpkg-deb -x "$archive" "$folder"; done
  touch "$folder/unpacked"
}

portable_arm() {
  need_packages g++-aarch64-linux-gnu qemu-user
  export ARM_ROOT=$portable/arm-root
  need_arm_libraries "$ARM_ROOT"
  cmake -B "$portable/arm" "${portable_flags[@]}" --toolchain tests/portable/aarch64.cmake >/dev/null
  cmake --build "$portable/arm" --parallel "$(nproc)" --target onnxfit_cli onnxfit_tests
  local qemu=(qemu-aarch64 -L /usr/aarch64-linux-gnu
    -E "LD_LIBRARY_PATH=$ARM_ROOT/usr/lib/aarch64-linux-gnu:$ARM_ROOT/lib/aarch64-linux-gnu")
  seq 0 $(($(nproc) - 1)) | GTEST_TOTAL_SHARDS=$(nproc) xargs -P "$(nproc)" -I{} env GTEST_SHARD_INDEX={} "${qemu[@]}" \
    "$portable/arm/bin/onnxfit_tests" --gtest_brief=1 --gtest_filter='*Kernel.*:*Kernels.*:VectorMath.*:NarrowWeights.*:Workers.*'
  test_command arm 40 "${qemu[@]}"
}

portable_minimal() {
  cmake -B "$portable/minimal" -G Ninja --log-level=WARNING -DONNXFIT_MINIMAL=ON \
    -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" -DCMAKE_COMPILE_WARNING_AS_ERROR=ON >/dev/null
  cmake --build "$portable/minimal" --parallel "$(nproc)"
  cmake --install "$portable/minimal" --strip --prefix "$portable/minimal/installed"
  build/venv/bin/python -m pytest tests/portable
}

test_portable() {
  configure
  need_python base tests
  export ONNXFIT_SEEDS=0:40
  for stage in ${*:-minimal gcc clang debian arm}; do
    say "portable: $stage"
    "portable_$stage"
  done
}
