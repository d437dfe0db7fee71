# The core without Python, so that tests can also cross-compile it and build it with sanitizers.
find_package(Threads REQUIRED)

add_library(fp8kit_core STATIC
  both_ways.cpp dispatch.cpp grid.cpp pool.cpp reader.cpp run.cpp system.cpp worker.cpp
  product/emulate.cpp product/few_rows.cpp product/integer_rows.cpp product/integers.cpp
  product/matrix.cpp product/pairs.cpp product/strips.cpp simd/portable.cpp)
target_include_directories(fp8kit_core PUBLIC . ../src/fp8kit/include)
target_link_libraries(fp8kit_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_compile_features(fp8kit_core PUBLIC cxx_std_17)
# A fused multiply-add that the code does not ask for would change results from one CPU to the next.
target_compile_options(fp8kit_core PUBLIC -ffp-contract=off -Wall -Wextra -Werror=switch)
set_target_properties(fp8kit_core PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

# Only these files are compiled for more than the baseline; dispatch.cpp checks the CPU first.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(fp8kit_core PRIVATE simd/avx2.cpp simd/avx512.cpp)
  target_compile_definitions(fp8kit_core PRIVATE FP8KIT_X86_64)
  set_source_files_properties(simd/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mfma")
  set_source_files_properties(simd/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vbmi;-mavx512vnni;-mfma")
  # On Windows, GCC aligns the stack to 16 bytes, and still spills wider vectors with aligned moves.
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    target_compile_options(fp8kit_core PRIVATE -Wa,-muse-unaligned-vector-move)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(fp8kit_core PRIVATE simd/neon.cpp)
  target_compile_definitions(fp8kit_core PRIVATE FP8KIT_ARM64)
endif()
