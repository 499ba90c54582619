#include "plan/planner.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

namespace torch_tiled::plan {
namespace {

constexpr int64_t kSaturated = std::numeric_limits<int64_t>::max();

int64_t saturating_multiply(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? kSaturated : product;
}

int64_t saturating_add(int64_t a, int64_t b) {
  int64_t sum;
  return __builtin_add_overflow(a, b, &sum) ? kSaturated : sum;
}

int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

int64_t count(const Footprint& footprint, const Sizes& lengths) {
  int64_t total = footprint.factor;
  for (int axis : footprint.axes) total = saturating_multiply(total, lengths.at(axis));
  return total;
}

class Search {
 public:
  Search(std::vector<Axis> axes, const std::vector<Footprint>& footprints, int64_t budget)
      : axes_(std::move(axes)), footprints_(footprints), budget_(budget) {
    for (Axis& axis : axes_) {
      if (axis.extent < 0 || axis.least < 1 || axis.most < 1 || axis.granule < 1) {
        throw std::invalid_argument("an axis has a negative extent or a bound below 1");
      }
      axis.extent = std::max<int64_t>(axis.extent, 1);
      axis.least = std::min(axis.least, axis.extent);
      axis.most = std::clamp(axis.most, axis.least, axis.extent);
      lengths_.push_back(std::clamp(axis.efficient, axis.least, axis.most));
    }
  }

  std::optional<Tiling> run() {
    while (!fits()) {
      if (!halve_longest()) return std::nullopt;
    }
    // Growing the last axis first is what makes the first axis the first to be split.
    for (size_t axis = axes_.size(); axis-- > 0;) grow(axis);
    for (size_t axis = 0; axis < axes_.size(); ++axis) even_out(axis);
    return Tiling{lengths_, scratch_bytes(lengths_, footprints_)};
  }

 private:
  bool fits() const {
    for (const Footprint& footprint : footprints_) {
      const int64_t elements = count(footprint, lengths_);
      if (elements == kSaturated || elements > footprint.max_count) return false;
    }
    const int64_t bytes = scratch_bytes(lengths_, footprints_);
    return bytes != kSaturated && bytes <= budget_;
  }

  bool halve_longest() {
    std::optional<size_t> longest;
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      if (lengths_[axis] == axes_[axis].least) continue;
      if (!longest || lengths_[axis] > lengths_[*longest]) longest = axis;
    }
    if (longest) lengths_[*longest] = std::max(lengths_[*longest] / 2, axes_[*longest].least);
    return longest.has_value();
  }

  void grow(size_t axis) {
    int64_t fitting = lengths_[axis];
    int64_t ceiling = axes_[axis].most;
    while (fitting < ceiling) {
      lengths_[axis] = fitting + divide_up(ceiling - fitting, 2);
      if (fits()) {
        fitting = lengths_[axis];
      } else {
        ceiling = lengths_[axis] - 1;
      }
    }
    lengths_[axis] = fitting;
  }

  // Keeps the number of tiles but avoids a sliver at the end.
  void even_out(size_t index) {
    const Axis& axis = axes_[index];
    int64_t& length = lengths_[index];
    if (length == axis.extent) return;
    const int64_t step = length - length % axis.granule >= axis.least ? axis.granule : 1;
    const int64_t tiles = divide_up(axis.extent, length - length % step);
    const int64_t even = std::max(divide_up(axis.extent, tiles), axis.least);
    length = divide_up(even, step) * step;
  }

  std::vector<Axis> axes_;
  const std::vector<Footprint>& footprints_;
  int64_t budget_;
  Sizes lengths_;
};

}  // namespace

std::optional<Tiling> choose_tiling(const std::vector<Axis>& axes,
                                    const std::vector<Footprint>& footprints, int64_t budget) {
  return Search(axes, footprints, budget).run();
}

int64_t scratch_bytes(const Sizes& lengths, const std::vector<Footprint>& footprints) {
  int64_t total = 0;
  for (const Footprint& footprint : footprints) {
    const int64_t elements = count(footprint, lengths);
    total = saturating_add(total, saturating_multiply(elements, footprint.scratch_bytes_each));
  }
  return total;
}

TileWalk::TileWalk(std::vector<Span> box, Sizes lengths)
    : box_(std::move(box)), lengths_(std::move(lengths)) {
  if (box_.size() != lengths_.size()) throw std::invalid_argument("one length is needed per span");
  for (size_t axis = 0; axis < box_.size(); ++axis) {
    if (lengths_[axis] < 1 || box_[axis].start < 0) {
      throw std::invalid_argument("a length is below 1 or a span starts below 0");
    }
    finished_ |= box_[axis].stop <= box_[axis].start;
    starts_.push_back(box_[axis].start);
  }
}

std::optional<std::vector<Span>> TileWalk::next() {
  if (finished_) return std::nullopt;
  std::vector<Span> tile;
  for (size_t axis = 0; axis < box_.size(); ++axis) {
    const int64_t start = starts_[axis];
    tile.push_back({start, start + std::min(lengths_[axis], box_[axis].stop - start)});
  }
  finished_ = true;
  for (size_t axis = box_.size(); finished_ && axis-- > 0;) {
    finished_ = tile[axis].stop == box_[axis].stop;
    starts_[axis] = finished_ ? box_[axis].start : tile[axis].stop;
  }
  return tile;
}

}  // namespace torch_tiled::plan
