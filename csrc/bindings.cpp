// The native module. It includes no torch header, so one binary serves every torch version.
#include <pybind11/pybind11.h>

#include "scope.h"

namespace torch_tiled::plan {
void bind(pybind11::module_& module);
}

namespace torch_tiled::cpu {
void bind(pybind11::module_& module);
}

namespace torch_tiled::mps {
void bind(pybind11::module_& module);
}

namespace torch_tiled::cuda {
void bind(pybind11::module_& module);
}

PYBIND11_MODULE(_C, module) {
  torch_tiled::Scope::bind(module);
  torch_tiled::plan::bind(module);
  torch_tiled::cpu::bind(module);
  torch_tiled::mps::bind(module);
  torch_tiled::cuda::bind(module);
}
