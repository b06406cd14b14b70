# A project of its own. Give CMAKE_PREFIX_PATH the folder that onnxfit was installed into.
cmake_minimum_required(VERSION 3.25)
project(learn_on_device LANGUAGES CXX)

find_package(onnxfit 0.1 REQUIRED)

add_executable(learn_on_device learn_on_device.cc)
target_link_libraries(learn_on_device PRIVATE onnxfit::onnxfit)
