cmake_minimum_required(VERSION 3.26)
project(fp8kit LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
add_subdirectory(csrc)

python_add_library(_core MODULE USE_SABI 3.11 WITH_SOABI csrc/module.cpp)
target_link_libraries(_core PRIVATE fp8kit_core)
target_compile_definitions(_core PRIVATE
  FP8KIT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS _core DESTINATION fp8kit/_backends/native)
