#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <utility>

#include "plan/planner.h"

namespace py = pybind11;

namespace torch_tiled::plan {
namespace {

// Python passes each struct as a tuple of its fields.
using AxisFields = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>;
using FootprintFields = std::tuple<std::vector<int>, int64_t, int64_t, int64_t>;
using SpanFields = std::pair<int64_t, int64_t>;

template <typename Struct, typename Fields>
std::vector<Struct> unpack(const std::vector<Fields>& rows) {
  std::vector<Struct> structs;
  for (const Fields& row : rows) {
    structs.push_back(std::apply([](const auto&... fields) { return Struct{fields...}; }, row));
  }
  return structs;
}

}  // namespace

void bind(py::module_& module) {
  module.def("choose_tiling",
             [](const std::vector<AxisFields>& axes, const std::vector<FootprintFields>& footprints,
                int64_t budget) -> py::object {
               const auto tiling =
                   choose_tiling(unpack<Axis>(axes), unpack<Footprint>(footprints), budget);
               if (!tiling) return py::none();
               return py::make_tuple(tiling->lengths, tiling->scratch_bytes);
             });
  module.def("scratch_bytes",
             [](const Sizes& lengths, const std::vector<FootprintFields>& footprints) {
               return scratch_bytes(lengths, unpack<Footprint>(footprints));
             });
  py::class_<TileWalk>(module, "TileWalk")
      .def(py::init([](const std::vector<SpanFields>& box, Sizes lengths) {
        return TileWalk(unpack<Span>(box), std::move(lengths));
      }))
      .def("__iter__", [](py::object self) { return self; })
      .def("__next__", [](TileWalk& walk) {
        const auto tile = walk.next();
        if (!tile) throw py::stop_iteration();
        std::vector<SpanFields> spans;
        for (const Span& span : *tile) spans.emplace_back(span.start, span.stop);
        return spans;
      });
}

}  // namespace torch_tiled::plan
