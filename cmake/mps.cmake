# Adds the Apple GPU code to a target. The Objective-C++ is optional: if a trial build of it fails,
# the module is built without it, and keeps its portable, CPU and Metal routes.
option(TORCH_TILED_OBJCXX "Build the Objective-C++ routes" ${APPLE})

function(add_mps target)
  cmake_path(SET csrc NORMALIZE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../csrc")
  target_sources(${target} PRIVATE "${csrc}/mps/bindings.cpp" "${csrc}/mps/descriptors.cpp")
  if(NOT TORCH_TILED_OBJCXX)
    return()
  endif()

  set(sources "${csrc}/mps/device.mm" "${csrc}/mps/products.mm")
  set(flags -fobjc-arc)
  set(libraries objc "-framework Foundation" "-framework Metal"
                "-framework MetalPerformanceShaders")
  set(trial_main "${CMAKE_CURRENT_BINARY_DIR}/objcxx_trial.cpp")
  file(WRITE "${trial_main}" "int main() {}\n")
  try_compile(objcxx_builds "${CMAKE_CURRENT_BINARY_DIR}/objcxx_trial"
    SOURCES "${trial_main}" ${sources}
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${csrc}"
    COMPILE_DEFINITIONS ${flags}
    LINK_LIBRARIES ${libraries}
    OUTPUT_VARIABLE log)

  if(objcxx_builds)
    target_sources(${target} PRIVATE ${sources})
    set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "${flags}")
    target_link_libraries(${target} PRIVATE ${libraries})
    set(outcome TORCH_TILED_OBJCXX_BUILT)
  else()
    message(WARNING "The Objective-C++ failed to build. torch_tiled will work without it, but "
                    "large products on mps will be slower. Please report this:\n${log}")
    set(outcome TORCH_TILED_OBJCXX_FAILED)
  endif()
  set_source_files_properties("${csrc}/mps/bindings.cpp" PROPERTIES COMPILE_DEFINITIONS ${outcome})
endfunction()
