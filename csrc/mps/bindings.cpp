#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "mps/descriptors.h"
#include "mps/gpu.h"

namespace py = pybind11;

namespace torch_tiled::mps {
namespace {

void bind_descriptors(py::module_& module) {
  using Triple = std::array<int64_t, 3>;
  py::class_<Matrices>(module, "Matrices").def(py::init<int64_t, int64_t, Triple, Triple>());
  py::class_<Array>(module, "Array")
      .def_readonly("byte_offset", &Array::byte_offset)
      .def_readonly("shape", &Array::shape)
      .def_readonly("transposed", &Array::transposed);
  py::class_<Multiplication>(module, "Multiplication")
      .def_readonly("left", &Multiplication::left)
      .def_readonly("right", &Multiplication::right)
      .def_readonly("result", &Multiplication::result);
  py::enum_<Element>(module, "Element")
      .value("float32", Element::kFloat32)
      .value("float16", Element::kFloat16)
      .value("bfloat16", Element::kBFloat16);
  module.def("describe_product", describe_product);
}

#ifdef TORCH_TILED_OBJCXX_BUILT
void bind_gpu(py::module_& module) {
  py::class_<DeviceFacts>(module, "DeviceFacts")
      .def_readonly("name", &DeviceFacts::name)
      .def_readonly("macos", &DeviceFacts::macos)
      .def_readonly("apple_family", &DeviceFacts::apple_family)
      .def_readonly("max_buffer_bytes", &DeviceFacts::max_buffer_bytes)
      .def_readonly("working_set_bytes", &DeviceFacts::working_set_bytes);
  module.def("device_facts", device_facts);
  module.def("can_multiply", can_multiply);
  module.def(
      "multiply",
      [](uintptr_t left, uintptr_t right, uintptr_t result, Element element,
         const std::vector<Multiplication>& multiplications) {
        const auto buffer = [](uintptr_t address) { return reinterpret_cast<void*>(address); };
        multiply({buffer(left), buffer(right), buffer(result)}, element, multiplications);
      },
      py::call_guard<py::gil_scoped_release>());
}
#endif

}  // namespace

void bind(py::module_& parent) {
  py::module_ module = parent.def_submodule("mps");
  bind_descriptors(module);
#if defined(TORCH_TILED_OBJCXX_BUILT)
  bind_gpu(module);
  module.attr("objcxx") = "built";
#elif defined(TORCH_TILED_OBJCXX_FAILED)
  module.attr("objcxx") = "failed";
#else
  module.attr("objcxx") = "left out";
#endif
}

}  // namespace torch_tiled::mps
