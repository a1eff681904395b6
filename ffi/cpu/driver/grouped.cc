#include "cpu/driver/grouped.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <tuple>
#include <vector>

#include "cpu/driver/worker.h"
#include "cpu/system/scratch.h"

namespace jax_gemm::cpu {
namespace {

// The list of groups is run and emptied at this length, which bounds its memory.
constexpr size_t kMaxQueued = 8192;

constexpr int64_t kZeroedPerGroup = int64_t{1} << 16;
constexpr int64_t kNoGroup = -1;

// Rows [begin, begin + size) of the ragged axis at one batch index. When a ragged K has outer
// loops, `begin` is instead the index of the first of the runs that add up to `size`.
struct Group {
  int64_t batch;
  int64_t index;  // kNoGroup for rows that are to be zeroed.
  int64_t begin;
  int64_t size;
  double cycles;
};

// One tile of a group, or all the tiles of several.
struct Task {
  size_t first;
  size_t groups;
  int64_t tile;
  double tile_cycles;
};

constexpr int64_t kAllTiles = -1;

void Zero(const Problem& rows) {
  const Tensors& tensors = rows.tensors;
  const int64_t run = rows.n.stride[kOut] == 1 ? rows.n.size : 1;
  for (const Tensor& tensor : {tensors.out[0], tensors.out[1], tensors.aux[0], tensors.aux[1]}) {
    for (int64_t m = 0; tensor.present && m < rows.m.size; ++m) {
      for (int64_t n = 0; n < rows.n.size; n += run) {
        std::memset(tensor.At(m * rows.m.stride[kOut] + n * rows.n.stride[kOut]), 0,
                    run * SizeOf(tensor.dtype));
      }
    }
  }
}

class Queue {
 public:
  Queue(const Problem& problem, const Kernels& kernels, const Resources& resources,
        const ThreadPool& pool)
      : problem_(problem),
        kernels_(kernels),
        arithmetic_(ChooseArithmetic(problem, Path::kBlocked, kernels)),
        resources_(resources),
        pool_(pool),
        tile_(ChooseGroupTile(problem, kernels, resources.l2_bytes)) {}

  void AddRaggedM(int64_t batch) {
    const int64_t at = problem_.batch.Offset(kSizes, batch);
    int64_t row = problem_.GroupsBegin(at);
    AddZeros(batch, 0, row);
    for (int64_t index = 0; index < problem_.groups.axis.size; ++index) {
      const int64_t end = problem_.GroupEnd(at, index, row);
      if (end > row) Add({batch, index, row, end - row, Cost(end - row, problem_.depth())});
      row = end;
    }
    AddZeros(batch, row, problem_.m.size);
  }

  void AddRaggedK(int64_t batch) {
    const int64_t matrix = problem_.batch.Offset(kSizes, batch);
    const Loops& outer = problem_.outer_k;
    std::vector<int64_t> rows(problem_.k.size > 0 ? outer.size() : 0);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      rows[i] = problem_.GroupsBegin(matrix + outer.Offset(kSizes, i));
    }
    for (int64_t index = 0; index < problem_.groups.axis.size; ++index) {
      Group group{batch, index, has_runs() || rows.empty() ? std::ssize(runs_) : rows[0], 0, 0};
      for (int64_t i = 0; i < std::ssize(rows); ++i) {
        const int64_t sizes_at = matrix + outer.Offset(kSizes, i);
        const int64_t size = problem_.GroupEnd(sizes_at, index, rows[i]) - rows[i];
        const Offsets at = problem_.k.Advance(outer.Advance({}, i), rows[i]);
        if (size > 0 && problem_.formats.b.has_blocks() &&
            rows[i] % problem_.formats.b.block != 0) {
          throw InvalidCall("with blocks along a ragged K, each group must start with a block");
        }
        if (has_runs() && size > 0) {
          runs_.push_back({at[kA], at[kB], problem_.EntryOf(sizes_at, rows[i]), size});
        }
        group.size += size;
        rows[i] += size;
      }
      group.cycles = Cost(problem_.m.size, group.size);
      Add(group);
    }
  }

  void Flush() {
    double cycles = 0;
    for (const Group& group : groups_) cycles += group.cycles;
    const int64_t workers = Workers(problem_, resources_, cycles);
    const std::vector<Task> tasks = MakeTasks(workers, cycles);
    const auto run = [&](int64_t task) { Run(tasks[task]); };
    pool_.ParallelFor(Min(workers, std::ssize(tasks)), std::ssize(tasks), std::cref(run),
                      HelpersAfter(problem_));
    groups_.clear();
    runs_.clear();
  }

 private:
  bool has_runs() const { return problem_.ragged == Ragged::kK && problem_.outer_k.rank > 0; }

  double Cost(int64_t rows, int64_t depth) const {
    return Cycles(problem_, arithmetic_, rows, problem_.n.size, depth);
  }

  void Add(const Group& group) {
    groups_.push_back(group);
    if (Max(groups_.size(), runs_.size()) >= kMaxQueued) Flush();
  }

  void AddZeros(int64_t batch, int64_t begin, int64_t end) {
    const int64_t step = CeilDiv(kZeroedPerGroup, problem_.n.size);
    for (int64_t row = begin; row < end; row += step) {
      const int64_t size = Min(step, end - row);
      Add({batch, kNoGroup, row, size, Cost(size, 0)});
    }
  }

  // Restates `dense`, a copy of the whole problem, as one group's.
  Schedule Focus(Problem& dense, const Group& group, double tile_cycles) const {
    Offsets at = problem_.batch.Advance({}, group.batch);
    if (group.index != kNoGroup) at = problem_.groups.axis.Advance(at, group.index);
    if (!has_runs() && group.size > 0) at = problem_.ragged_axis().Advance(at, group.begin);
    if (problem_.ragged == Ragged::kK && group.size > 0) {
      const auto& [a, b, out] = problem_.formats;
      if (a.has_blocks()) at.of[kAParams] += a.ParamsOfStep(group.begin);
      if (b.has_blocks()) at.of[kBParams] += b.ParamsOfStep(group.begin);
    }
    if (problem_.index.present() && !has_runs() && group.size > 0) {
      dense.index.entries = problem_.index.entries + problem_.EntryOf(at[kSizes], group.begin);
    }
    dense.tensors = problem_.tensors;
    ShiftTensors(dense, at);
    dense.m = problem_.m;
    dense.n = problem_.n;
    dense.k = problem_.k;
    dense.epilogue = problem_.epilogue;
    (problem_.ragged == Ragged::kM ? dense.m : dense.k).size = group.size;
    if (!OwnsOperandSum(problem_.batch, group.batch)) dense.epilogue.sum_of = SumOf::kNothing;
    dense.batch.rank = 0;
    if (has_runs()) {
      // A loop of one turn tells the scheduler that K is not evenly strided.
      dense.outer_k.rank = 1;
      dense.outer_k.axes[0] = {.size = 1, .stride = {}};
    }
    if (group.index == kNoGroup) return {};
    return MakeTiles(dense, tile_, kernels_, resources_, tile_cycles);
  }

  // Few rows read their weights fastest uncut, so they are cut only to occupy every worker.
  bool IsFew(const Group& group) const {
    return problem_.ragged == Ragged::kM && group.size <= tile_.few_rows;
  }

  // Groups of few rows go first, then the largest groups. Tiles shrink as the work runs out, so
  // that the workers finish together without packing much twice.
  std::vector<Task> MakeTasks(int64_t workers, double cycles) {
    if (workers == 1) return {{0, groups_.size(), kAllTiles, cycles}};
    std::ranges::sort(groups_, {}, [&](const Group& group) {
      return std::tuple(!IsFew(group), -group.cycles, group.index);
    });
    const auto share = [&](double work) { return work / static_cast<double>(workers); };
    const double whole_share = share(cycles);
    const double least = Max(whole_share / 8, kCyclesPerTask);
    std::vector<Task> tasks;
    Problem dense = problem_;
    double bunched = kCyclesPerTask;
    for (size_t i = 0; i < groups_.size(); cycles -= groups_[i++].cycles) {
      const Group& group = groups_[i];
      const double tile_cycles = IsFew(group) ? whole_share : Max(share(cycles) / 2, least);
      if (group.cycles > kCyclesPerTask && group.index != kNoGroup) {
        const int64_t tiles = Focus(dense, group, tile_cycles).tiles;
        for (int64_t tile = 0; tile < tiles; ++tile) tasks.push_back({i, 1, tile, tile_cycles});
        bunched = kCyclesPerTask;
        continue;
      }
      if (bunched >= kCyclesPerTask) {
        tasks.push_back({i, 0, kAllTiles, tile_cycles});
        bunched = 0;
      }
      ++tasks.back().groups;
      bunched += group.cycles;
    }
    return tasks;
  }

  void Run(const Task& task) const {
    Problem dense = problem_;
    for (const Group& group : std::span(groups_).subspan(task.first, task.groups)) {
      const Schedule schedule = Focus(dense, group, task.tile_cycles);
      if (group.index == kNoGroup) {
        Zero(dense);
        continue;
      }
      const Worker worker(dense, schedule, kernels_, ThreadScratch(schedule.worker.total()),
                          nullptr, std::span(runs_).subspan(has_runs() ? group.begin : 0));
      const int64_t end = task.tile == kAllTiles ? schedule.tiles : task.tile + 1;
      for (int64_t tile = Max<int64_t>(task.tile, 0); tile < end; ++tile) {
        worker.Run(schedule.TileAt(tile));
      }
    }
  }

  const Problem& problem_;
  const Kernels& kernels_;
  const Arithmetic& arithmetic_;  // For estimating costs. Each group chooses its own.
  const Resources& resources_;
  const ThreadPool& pool_;
  const GroupTile tile_;
  std::vector<Group> groups_;
  std::vector<RunOfK> runs_;
};

}  // namespace

void GroupedGemm(const Problem& problem, const Kernels& kernels, const Resources& resources,
                 const ThreadPool& pool) {
  Queue queue(problem, kernels, resources, pool);
  for (int64_t batch = 0; batch < problem.batch.size(); ++batch) {
    if (problem.ragged == Ragged::kM) {
      queue.AddRaggedM(batch);
    } else {
      queue.AddRaggedK(batch);
    }
  }
  queue.Flush();
}

std::string DescribeGrouped(const Problem& problem, const Kernels& kernels, int64_t l2_bytes) {
  const GroupTile tile = ChooseGroupTile(problem, kernels, l2_bytes);
  const std::string blocks = "blocks of " + std::to_string(tile.cols) + " columns";
  const std::string kind = problem.index.present() ? "indexed ragged" : "ragged";
  if (problem.ragged == Ragged::kK) return kind + " K, " + blocks;
  return kind + " M, few-row to " + std::to_string(tile.few_rows) + " rows, " + blocks;
}

}  // namespace jax_gemm::cpu
