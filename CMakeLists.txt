cmake_minimum_required(VERSION 3.26)
project(fp8kit LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "fp8kit's kernels need the vector types of GCC or Clang, which MSVC lacks. "
    "Install the wheel for Windows: see docs/install.md.")
endif()

if(DEFINED WINDOWS_PYTHON)
  # .ci/windows builds on Linux, where CMake cannot run that Python to ask it anything.
  set(Python_NumPy_INCLUDE_DIRS ${WINDOWS_NUMPY}/_core/include)
  function(add_extension name)
    add_library(${name} MODULE ${ARGN})
    target_compile_definitions(${name} PRIVATE Py_LIMITED_API=0x030b0000 MS_WIN64)
    target_include_directories(${name} SYSTEM PRIVATE ${WINDOWS_PYTHON}/include)
    target_link_libraries(${name} PRIVATE ${WINDOWS_PYTHON}/libs/python3.lib)
    set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .pyd)
  endfunction()
else()
  # A free-threaded Python has no stable ABI, and scikit-build-core then asks for none.
  if(DEFINED SKBUILD AND NOT SKBUILD_SABI_COMPONENT)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  else()
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule NumPy)
    set(stable_abi USE_SABI 3.11)
  endif()
  function(add_extension name)
    python_add_library(${name} MODULE ${stable_abi} WITH_SOABI ${ARGN})
  endfunction()
endif()
if(MINGW)
  add_link_options(-static) # or users would need the compiler's DLLs
endif()
add_subdirectory(csrc)

add_extension(_core
  csrc/module/call.cpp csrc/module/conversions.cpp csrc/module/feedback.cpp
  csrc/module/module.cpp csrc/module/products.cpp)
target_link_libraries(_core PRIVATE fp8kit_core)
target_compile_definitions(_core PRIVATE
  FP8KIT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS _core DESTINATION fp8kit/_backends/native)

# The only part that needs NumPy's headers. It is given the kernels of `_core` when it is imported.
add_extension(_numpy
  csrc/dtype/casts.cpp csrc/dtype/elements.cpp csrc/dtype/loops.cpp csrc/dtype/module.cpp
  csrc/dtype/small.cpp)
target_include_directories(_numpy PRIVATE src/fp8kit/include)
target_include_directories(_numpy SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_compile_features(_numpy PRIVATE cxx_std_17)
target_compile_options(_numpy PRIVATE -ffp-contract=off -Wall -Wextra)
set_target_properties(_numpy PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS _numpy DESTINATION fp8kit/_dtypes)
