# Builds the driver around one SIMD level of the sources in CSRC. See builds.py.
cmake_minimum_required(VERSION 3.24)
project(driver LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-Wall -Wextra)
include_directories(${CSRC})

include(${CSRC}/cpu/kernels.cmake)
set(SIMD_LEVELS ${LEVEL})
if(AVX512_STAND_IN)
  set(SIMD_FLAGS_avx512)
  add_compile_options(${SIMD_FLAGS_avx2} -Wno-psabi
    -include ${CMAKE_CURRENT_LIST_DIR}/avx512_stand_in.h)
endif()
add_executable(driver driver.cpp ../support/blas.cpp ${CSRC}/plan/planner.cpp)
add_cpu_kernels(driver)
target_link_libraries(driver PRIVATE pthread)
