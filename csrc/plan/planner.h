// Chooses the tile shape for a loop nest, and numbers the tiles. Integers only.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace torch_tiled::plan {

using Sizes = std::vector<int64_t>;

// One loop of the nest. A tile's length along it lies in [least, most].
struct Axis {
  int64_t extent;
  int64_t least;
  int64_t efficient;  // Later axes are split before this one gets any shorter.
  int64_t most;
  int64_t granule;  // Every tile but the last is a multiple of this, where that fits.
};

// Something that grows with the tile: `factor` times the product of its lengths along `axes`.
struct Footprint {
  std::vector<int> axes;
  int64_t factor;
  int64_t max_count;
  int64_t scratch_bytes_each;
};

struct Tiling {
  Sizes lengths;
  int64_t scratch_bytes;
};

// The largest tile that keeps every footprint within its count and their sum within `budget`,
// splitting earlier axes first. Empty if not even the smallest tile does.
std::optional<Tiling> choose_tiling(const std::vector<Axis>& axes,
                                    const std::vector<Footprint>& footprints, int64_t budget);

// The scratch of a tile with these lengths, saturated at INT64_MAX.
int64_t scratch_bytes(const Sizes& lengths, const std::vector<Footprint>& footprints);

struct Span {
  int64_t start;
  int64_t stop;
};

// Walks the tiles of a box in row-major order, holding nothing but its position.
class TileWalk {
 public:
  TileWalk(std::vector<Span> box, Sizes lengths);
  std::optional<std::vector<Span>> next();

 private:
  std::vector<Span> box_;
  Sizes lengths_;
  Sizes starts_;
  bool finished_ = false;
};

}  // namespace torch_tiled::plan
