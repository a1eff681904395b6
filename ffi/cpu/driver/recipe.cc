#include "cpu/driver/recipe.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <functional>
#include <vector>

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kElementsPerWorker = 1 << 16;
// A tile has a scale for each column, or for each run of a row. No run is shorter than a panel.
constexpr int64_t kMaxTileScales = kRecipeRows * kRecipeCols / kPanel;

// Rows of the source that are as high as a tile. If it transposes, they also lie in one block.
struct Band {
  int64_t row;
  int64_t rows;
  int64_t step;       // If it transposes, the first of its steps in the result.
  int64_t scale_row;  // If it transposes.
};

std::vector<Band> Bands(const Quantization& q) {
  std::vector<Band> bands;
  const bool has_blocks = q.transposes && q.block != 0;
  const int64_t height = has_blocks ? Min(q.block, kRecipeRows) : kRecipeRows;
  int64_t next_block = 0;
  const auto add = [&](int64_t begin, int64_t end, int64_t group) {
    for (int64_t row = begin; row < end; row += height) {
      const int64_t step = has_blocks ? next_block * q.block + row - begin : row;
      bands.push_back({row, Min(height, end - row), step, has_blocks ? step / q.block : group});
    }
    if (has_blocks) next_block += CeilDiv(end - begin, q.block);
  };
  if (!q.has_groups()) {
    add(0, q.rows, 0);
    return bands;
  }
  int64_t begin = std::clamp<int64_t>(*q.start, 0, q.rows);
  for (int64_t group = 0; group < q.groups; ++group) {
    const int64_t end = Min(begin + Max(q.sizes[group], 0), q.rows);
    add(begin, end, q.tile == 0 ? 0 : group);
    begin = end;
  }
  return bands;
}

class Passes {
 public:
  Passes(const Quantization& quantization, const Kernels& kernels)
      : q_(quantization),
        kernels_(kernels),
        bands_(Bands(quantization)),
        tiles_across_(CeilDiv(q_.cols, kRecipeCols)) {}

  int64_t tiles() const { return q_.matrices * std::ssize(bands_) * tiles_across_; }

  // Raises the scales to the greatest magnitudes that the tile has under them.
  void Measure(int64_t index) const {
    const Place place = PlaceOf(index);
    alignas(kCacheLine) int32_t magnitudes[kMaxTileScales];
    kernels_.measure_tile(place.tile, magnitudes);
    ForEachScale(place, [&](int64_t i, float& scale) {
      const std::atomic_ref<float> shared(scale);
      float known = shared.load(std::memory_order_relaxed);
      while (std::bit_cast<int32_t>(known) < magnitudes[i] &&
             !shared.compare_exchange_weak(known, std::bit_cast<float>(magnitudes[i]),
                                           std::memory_order_relaxed)) {
      }
    });
  }

  // Turns those magnitudes into scales. The first of the lines that share one has it for them all.
  void FinishScales() const {
    const int64_t lines = q_.scale_lines();
    const int64_t tile = Max<int64_t>(q_.tile, 1);
    for (int64_t row = 0; row < q_.scale_rows * q_.matrices; ++row) {
      float* scales = q_.scales + row * lines;
      for (int64_t first = 0; first < lines; first += tile) {
        std::fill(scales + first, scales + Min(first + tile, lines),
                  q_.ScaleOf(std::bit_cast<uint32_t>(scales[first])));
      }
    }
  }

  void Round(int64_t index) const {
    const Place place = PlaceOf(index);
    alignas(kCacheLine) float scales[kMaxTileScales];
    std::fill_n(scales, kRecipeCols, 1.0F);
    ForEachScale(place, [&](int64_t i, const float& scale) { scales[i] = scale; });
    const int64_t line = place.matrix * q_.lines() + (q_.transposes ? place.col : place.band.row);
    const int64_t step = q_.transposes ? place.band.step : place.col;
    kernels_.round_tile({.tile = place.tile,
                         .scales = scales,
                         .element = q_.element,
                         .to = q_.values + line * q_.steps + step,
                         .to_stride = q_.steps});
  }

 private:
  struct Place {
    int64_t matrix;
    Band band;
    int64_t col;
    RecipeTile tile;
  };

  Place PlaceOf(int64_t index) const {
    const int64_t col = index % tiles_across_ * kRecipeCols;
    const Band& band = bands_[index / tiles_across_ % std::ssize(bands_)];
    const int64_t matrix = index / tiles_across_ / std::ssize(bands_);
    const int64_t first = (matrix * q_.rows + band.row) * q_.cols + col;
    const int64_t run = q_.block == 0 ? kRecipeCols : q_.block;
    return {matrix, band, col,
            RecipeTile{.data = q_.source + first * SizeOf(q_.dtype),
                       .dtype = q_.dtype,
                       .stride = q_.cols,
                       .rows = band.rows,
                       .cols = Min(kRecipeCols, q_.cols - col),
                       .run = q_.transposes ? 0 : run}};
  }

  // Calls visit(i, scale) for each of the tile's scales, in the order of the kernels.
  template <typename Visit>
  void ForEachScale(const Place& place, const Visit& visit) const {
    const auto scale = [&](int64_t scale_row, int64_t line) -> float& {
      const int64_t first_of_tile = q_.tile == 0 ? 0 : line & -q_.tile;
      return q_.scales[(scale_row * q_.matrices + place.matrix) * q_.scale_lines() + first_of_tile];
    };
    if (q_.transposes) {
      for (int64_t i = 0; i < place.tile.cols; ++i) {
        visit(i, scale(place.band.scale_row, place.col + i));
      }
      return;
    }
    const int64_t runs = CeilDiv(place.tile.cols, place.tile.run);
    const int64_t first_block = q_.block == 0 ? 0 : place.col / q_.block;
    for (int64_t row = 0; row < place.band.rows; ++row) {
      for (int64_t run = 0; run < runs; ++run) {
        visit(row * runs + run, scale(first_block + run, place.band.row + row));
      }
    }
  }

  const Quantization& q_;
  const Kernels& kernels_;
  const std::vector<Band> bands_;
  const int64_t tiles_across_;
};

}  // namespace

void Quantize(const Quantization& quantization, const Kernels& kernels, const ThreadPool& pool) {
  const Quantization& q = quantization;
  const Passes passes(q, kernels);
  std::fill_n(q.scales, q.scale_count(), 0.0F);
  if (q.has_groups() || q.steps != (q.transposes ? q.rows : q.cols)) {
    std::fill_n(q.values, q.matrices * q.lines() * q.steps, std::byte{});
  }
  const int64_t worth = CeilDiv(q.matrices * q.rows * q.cols, kElementsPerWorker);
  const int64_t workers = std::min({worth, passes.tiles(), q.threads, pool.threads()});
  const auto for_each_tile = [&](const auto& run) {
    if (passes.tiles() == 0) return;
    pool.ParallelFor(Max<int64_t>(workers, 1), passes.tiles(), std::cref(run), Helpers::kStay);
  };
  for_each_tile([&](int64_t tile) { passes.Measure(tile); });
  passes.FinishScales();
  for_each_tile([&](int64_t tile) { passes.Round(tile); });
}

}  // namespace jax_gemm::cpu
