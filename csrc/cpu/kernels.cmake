# Builds the CPU kernels, which need no Python, for the extension and for tests/native.

# Keep these flags in step with detect_levels in core/dispatch.cpp. The baseline comes first, so
# that the linker prefers its copy of any function that levels share by mistake.
set(SIMD_LEVELS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND SIMD_LEVELS avx2 avx512)
  set(SIMD_FLAGS_avx2 -mavx2 -mfma -mf16c)
  set(SIMD_FLAGS_avx512 ${SIMD_FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "arm64|aarch64")
  list(APPEND SIMD_LEVELS neon)
endif()

function(add_cpu_kernels target)
  set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_sources(${target} PRIVATE
    ${folder}/core/blas.cpp ${folder}/core/dispatch.cpp ${folder}/core/threads.cpp)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  foreach(level IN LISTS SIMD_LEVELS)
    string(TOUPPER ${level} upper)
    add_library(kernels_${level} OBJECT ${sources} ${ARGN})
    target_compile_definitions(kernels_${level} PRIVATE
      TORCH_TILED_${upper} TORCH_TILED_LEVEL=${level} TORCH_TILED_LEVEL_NAME="${level}")
    # Without contraction a result is the same on every level, unless its kernel calls fma.
    target_compile_options(kernels_${level} PRIVATE
      ${SIMD_FLAGS_${level}} -ffp-contract=off -fno-math-errno -Wno-psabi)
    target_link_libraries(${target} PRIVATE kernels_${level})
  endforeach()
endfunction()
