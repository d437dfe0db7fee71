cmake_minimum_required(VERSION 3.26)
project(fp8kit LANGUAGES CXX)

# A free-threaded Python has no stable ABI, and scikit-build-core then asks for none.
if(DEFINED SKBUILD AND NOT SKBUILD_SABI_COMPONENT)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule NumPy)
  set(stable_abi USE_SABI 3.11)
endif()
add_subdirectory(csrc)

python_add_library(_core MODULE ${stable_abi} WITH_SOABI
  csrc/module/call.cpp csrc/module/conversions.cpp csrc/module/feedback.cpp
  csrc/module/module.cpp csrc/module/products.cpp)
target_link_libraries(_core PRIVATE fp8kit_core)
target_compile_definitions(_core PRIVATE
  FP8KIT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS _core DESTINATION fp8kit/_backends/native)

# The only part that needs NumPy's headers. It is given the kernels of `_core` when it is imported.
python_add_library(_numpy MODULE ${stable_abi} WITH_SOABI
  csrc/dtype/casts.cpp csrc/dtype/elements.cpp csrc/dtype/loops.cpp csrc/dtype/module.cpp
  csrc/dtype/small.cpp)
target_include_directories(_numpy PRIVATE src/fp8kit/include)
target_include_directories(_numpy SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_compile_features(_numpy PRIVATE cxx_std_17)
target_compile_options(_numpy PRIVATE -ffp-contract=off -Wall -Wextra)
set_target_properties(_numpy PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS _numpy DESTINATION fp8kit/_dtypes)
