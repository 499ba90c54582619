cmake_minimum_required(VERSION 3.24)
if(NOT DEFINED ENV{MACOSX_DEPLOYMENT_TARGET})
  set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS on which the module loads")
endif()
project(torch_tiled LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)
include_directories(csrc)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB PLAN_SOURCES CONFIGURE_DEPENDS csrc/plan/*.cpp)
pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp csrc/cpu/core/bindings.cpp csrc/cuda/launcher.cpp
                    ${PLAN_SOURCES})

include(csrc/cpu/kernels.cmake)
add_cpu_kernels(_C)

include(cmake/mps.cmake)
add_mps(_C)
