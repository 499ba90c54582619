// A context manager that Ctrl-C cannot leave half undone.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_tiled {

// Python may raise KeyboardInterrupt on the way into an `__exit__` that is written in Python, which
// then never runs. It cannot do so here, as long as the steps are built-in callables too.
struct Scope {
  pybind11::tuple setup;
  pybind11::tuple teardown;

  static void bind(pybind11::module_& module) {
    pybind11::class_<Scope>(module, "Scope")
        .def(pybind11::init<pybind11::tuple, pybind11::tuple>())
        .def("__enter__", [](const Scope& scope) { call_each(scope.setup); })
        .def("__exit__",
             [](const Scope& scope, const pybind11::args&) { call_each(scope.teardown); });
  }

  static void call_each(const pybind11::tuple& steps) {
    for (const pybind11::handle step : steps) step();
  }
};

}  // namespace torch_tiled
