// Launches a kernel on an NVIDIA GPU. Packing its arguments in Python would take longer than many
// kernels run. Python finds the driver's functions, so the module links nothing of NVIDIA's.
#include <pybind11/pybind11.h>

#include <cstdint>
#include <cstring>
#include <vector>

namespace py = pybind11;

namespace torch_tiled::cuda {
namespace {

// The bytes of a launch's arguments, as backends/gpu/launching.py defines them.
class Arguments {
 public:
  explicit Arguments(const py::tuple& arguments) {
    for (const py::handle argument : arguments) {
      starts_.push_back(bytes_.size());
      if (PyTuple_Check(argument.ptr())) {
        const auto fields = py::reinterpret_borrow<py::tuple>(argument);
        for (const py::handle field : fields) add_number(field, PyFloat_Check(fields[0].ptr()));
      } else if (argument.is_none()) {
        add(uint64_t{0});
      } else if (const py::object address = method_for_address(argument)) {
        add(address().cast<uint64_t>());
      } else {
        add_number(argument, PyFloat_Check(argument.ptr()));
      }
    }
  }

  // The driver copies from each address as many bytes as the kernel's parameter has.
  std::vector<void*> addresses() {
    std::vector<void*> found;
    for (const size_t start : starts_) found.push_back(bytes_.data() + start);
    return found;
  }

 private:
  // A tensor's `data_ptr`, or null for a number.
  static py::object method_for_address(py::handle value) {
    static const py::handle name = PyUnicode_InternFromString("data_ptr");
    const bool is_number = PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr());
    return is_number ? py::object() : py::getattr(value, name, py::handle());
  }

  void add_number(py::handle number, bool is_float) {
    is_float ? add(number.cast<float>()) : add(number.cast<int64_t>());
  }

  template <typename T>
  void add(T value) {
    bytes_.resize(bytes_.size() + sizeof value);
    std::memcpy(bytes_.data() + bytes_.size() - sizeof value, &value, sizeof value);
  }

  std::vector<char> bytes_;
  std::vector<size_t> starts_;
};

using GetContext = int (*)(uintptr_t* context);
using SetContext = int (*)(uintptr_t context);
using LaunchKernel = int (*)(uintptr_t function, unsigned, unsigned, unsigned, unsigned, unsigned,
                             unsigned, unsigned shared_bytes, uintptr_t stream, void** arguments,
                             void** extra);

struct Launcher {
  uintptr_t get_context, set_context, launch_kernel, context, function;
  unsigned group_size, device;

  // Returns the driver's status.
  int launch(const py::tuple& given, unsigned groups, uintptr_t stream) const {
    Arguments arguments(given);
    std::vector<void*> addresses = arguments.addresses();
    const py::gil_scoped_release released;  // A launch waits while the GPU's queue is full.
    const auto enter = reinterpret_cast<SetContext>(set_context);
    uintptr_t before = 0;
    reinterpret_cast<GetContext>(get_context)(&before);
    if (const int status = before == context ? 0 : enter(context)) return status;
    const int status = reinterpret_cast<LaunchKernel>(launch_kernel)(
        function, groups, 1, 1, group_size, 1, 1, 0, stream, addresses.data(), nullptr);
    // A thread with no context, such as autograd's, is on device 0. It keeps that one, or torch
    // would warn at its next matrix product.
    if (before != context && (before != 0 || device != 0)) enter(before);
    return status;
  }
};

}  // namespace

void bind(py::module_& module) {
  py::class_<Launcher>(module, "CudaLauncher")
      .def(py::init<uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, unsigned, unsigned>())
      .def("launch", &Launcher::launch);
}

}  // namespace torch_tiled::cuda
