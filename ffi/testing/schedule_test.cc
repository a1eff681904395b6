// Plays the real driver's tasks on many imagined cores. The kernels only count their cycles, and
// each task goes to the core that is free first, as it does in the pool.
#include <algorithm>
#include <cstdio>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "cpu/driver/gemm.h"

namespace jax_gemm::cpu {
namespace {

// How much later than the average core the last may finish.
constexpr double kMaxImbalance = 0.10;
// Smaller tiles pack more. This much more work than one thread has would make balance worthless.
constexpr double kMaxExtraWork = 0.5;
// About what waking a thread costs.
constexpr double kMinCyclesPerWorker = 20'000;

double& Clock() {
  static double cycles = 0;
  return cycles;
}

// Two vector multiply-adds a cycle, and two cycles for each vector that is copied or finished.
// Memory delivers a float in half a cycle, and entering the micro-kernel takes 50.
template <int64_t kLanes, int64_t kRegisterRows, int64_t kRegisterCols>
Kernels CountingKernels(const char* name) {
  static constexpr auto kVectors = [](int64_t rows, int64_t cols) {
    return static_cast<double>(rows * CeilDiv(cols, kLanes));
  };
  static constexpr auto kPack = [](const PackArgs& x) { Clock() += 2 * kVectors(x.rows, x.cols); };
  static constexpr auto kMultiplyStrip = [](const StripArgs& x) {
    Clock() += 50 + kVectors(x.rows * x.depth, x.cols) / 2;
  };
  static constexpr auto kMultiplyFewRows = [](const FewRowsArgs& x) {
    Clock() += Max(kVectors(x.rows * x.depth, x.cols), kLanes * kVectors(x.depth, x.cols)) / 2;
  };
  static constexpr Arithmetic kFloats{.vector_floats = kLanes,
                                      .register_rows = kRegisterRows,
                                      .register_cols = kRegisterCols,
                                      .pack_a = kPack,
                                      .pack_b = kPack,
                                      .multiply_strip = kMultiplyStrip,
                                      .multiply_few_rows = kMultiplyFewRows,
                                      .few_rows_take_nk = true};
  Kernels kernels{};
  kernels.name = name;
  kernels.floats = &kFloats;
  kernels.finish = [](const Problem&, const FinishArgs& x) {
    Clock() += 2 * kVectors(x.rows, x.cols);
  };
  return kernels;
}

struct Timeline {
  double work = 0;
  double elapsed = 0;
  int64_t workers = 0;
  bool has_serial_phase = false;
};

class ImaginedPool : public ThreadPool {
 public:
  ImaginedPool(int64_t threads, Timeline& timeline) : ThreadPool(threads, {}), line_(&timeline) {}

  void ParallelFor(int64_t workers, int64_t tasks, const std::function<void(int64_t)>& run,
                   Helpers /*then*/) const override {
    std::vector<double> cores(workers);
    for (int64_t task = 0; task < tasks; ++task) {
      const double start = Clock();
      run(task);
      *std::ranges::min_element(cores) += Clock() - start;
    }
    line_->work += std::reduce(cores.begin(), cores.end());
    line_->elapsed += std::ranges::max(cores);
    line_->workers = Max(line_->workers, workers);
    line_->has_serial_phase |= workers == 1 && cores[0] > 2 * kMinCyclesPerWorker;
  }

 private:
  Timeline* line_;
};

// The labels of a, b and the result, as in einsum. With a g, m is ragged.
struct Case {
  std::string a;
  std::string b;
  std::string out;
  int64_t m;
  int64_t k;
  int64_t n;
  int64_t count = 1;  // Of b or g.
  bool sums_columns = false;
};

// Shares that fall as the order statistics of an exponential distribution do.
std::vector<int32_t> UnevenSizes(int64_t rows, int64_t groups) {
  std::vector<int32_t> sizes(groups);
  double share = 0;
  for (int64_t g = 0; g < groups; ++g) {
    share += 1 / static_cast<double>(groups - g);
    sizes[g] =
        static_cast<int32_t>(share * static_cast<double>(rows) / static_cast<double>(groups));
  }
  sizes.back() += static_cast<int32_t>(rows) - std::reduce(sizes.begin(), sizes.end());
  return sizes;
}

int32_t Label(char letter) { return letter - 'a'; }

struct Operand {
  Operand(const Case& c, const std::string& labels) {
    int64_t size = 1;
    for (const char label : labels) {
      axes.push_back(Label(label));
      shape.push_back(label == 'm' ? c.m : (label == 'k' ? c.k : (label == 'n' ? c.n : c.count)));
      size *= shape.back();
    }
    data = std::make_unique_for_overwrite<std::byte[]>(size * sizeof(float));
  }

  Buffer buffer() const { return {data.get(), DType::kF32, shape}; }

  std::vector<int32_t> axes;
  std::vector<int64_t> shape;
  std::unique_ptr<std::byte[]> data;
};

Timeline Play(const Case& c, const Kernels& kernels, int64_t l2_bytes, int64_t threads) {
  const Operand a(c, c.a);
  const Operand b(c, c.b);
  const Operand out(c, c.out);
  const Operand z(c, c.out);
  const Operand sum(c, "n");
  const Operand groups(c, "g");
  std::vector<int32_t> sizes = UnevenSizes(c.m, c.count);
  Call call{{}, {a.buffer(), b.buffer()}, {out.buffer()}};
  Attributes& attributes = call.attributes;
  attributes.a_axes = a.axes;
  attributes.b_axes = b.axes;
  attributes.out_axes = out.axes;
  if ((c.b + c.out).find('g') != std::string::npos) {
    call.operands.push_back(
        {reinterpret_cast<std::byte*>(sizes.data()), DType::kS32, groups.shape});
    attributes.sizes_axes = groups.axes;
    attributes.ragged_axis = Label('m');
  }
  if (c.sums_columns) {
    call.operands.push_back(z.buffer());
    call.results.push_back(sum.buffer());
    attributes.z_axes = z.axes;
    attributes.sum_axes = sum.axes;
    attributes.epilogue.activation = Activation::kSilu;
    attributes.epilogue.derivative = true;
    attributes.epilogue.sum_of = SumOf::kOutput;
  }
  Timeline timeline;
  Clock() = 0;
  Gemm(MakeProblem(call), kernels, ImaginedPool(threads, timeline), l2_bytes);
  timeline.has_serial_phase |= Clock() > timeline.work + 1;
  return timeline;
}

bool Report(bool passes, const Case& c, const Kernels& kernels, int64_t threads, const char* what,
            double value) {
  if (!passes) {
    const std::string name = c.a + "," + c.b + "->" + c.out + " " + std::to_string(c.count) +
                             " x " + std::to_string(c.m) + "x" + std::to_string(c.k) + "x" +
                             std::to_string(c.n) + " on " + std::to_string(threads) + " threads";
    std::printf("%s, %s: %s %.3g\n", kernels.name, name.c_str(), what, value);
  }
  return passes;
}

// The benchmark's dense and grouped shapes, with their gradients.
bool LargeOnesAreBalanced(const Kernels& kernels, int64_t l2_bytes, int64_t threads) {
  std::vector<Case> cases{
      {"mk", "kn", "mn", 1024, 1024, 1024},   {"mk", "kn", "mn", 2048, 2048, 2048},
      {"mk", "kn", "mn", 512, 4096, 4096},    {"mk", "kn", "mn", 512, 768, 3072},
      {"mk", "kn", "mn", 512, 3072, 768},     {"mk", "nk", "mn", 512, 768, 3072, 1, true},
      {"km", "kn", "mn", 768, 512, 3072},     {"km", "kn", "mn", 3072, 512, 768},
      {"bmk", "bkn", "bmn", 128, 64, 128, 96}};
  for (const int64_t rows : {1, 4, 16}) {
    for (const char* b : {"kn", "nk"}) cases.push_back({"mk", b, "mn", rows, 4096, 4096});
  }
  for (const int64_t groups : {8, 64}) {
    cases.push_back({"mk", "gkn", "mn", 4096, 512, 512, groups});
    cases.push_back({"mk", "gnk", "mn", 4096, 512, 512, groups});
    cases.push_back({"mk", "mn", "gkn", 4096, 512, 512, groups});
  }
  bool passes = true;
  double worst_imbalance = 0;
  double worst_extra = 0;
  for (const Case& c : cases) {
    const Timeline line = Play(c, kernels, l2_bytes, threads);
    const double imbalance = line.elapsed * static_cast<double>(threads) / line.work - 1;
    const double extra = line.work / Play(c, kernels, l2_bytes, 1).work - 1;
    passes &= Report(imbalance <= kMaxImbalance, c, kernels, threads, "imbalance", imbalance);
    passes &= Report(extra <= kMaxExtraWork, c, kernels, threads, "extra work", extra);
    passes &= Report(!line.has_serial_phase, c, kernels, threads, "a serial phase in", line.work);
    worst_imbalance = Max(worst_imbalance, imbalance);
    worst_extra = Max(worst_extra, extra);
  }
  std::printf("%-8s%3.0f threads: at most %4.1f%% imbalance and %4.1f%% extra work\n", kernels.name,
              static_cast<double>(threads), 100 * worst_imbalance, 100 * worst_extra);
  return passes;
}

bool SmallOnesWakeFew(const Kernels& kernels, int64_t l2_bytes, int64_t threads) {
  bool passes = true;
  for (const int64_t size : {8, 32, 64, 96, 128, 192, 256, 384}) {
    for (const Case& c :
         {Case{"mk", "kn", "mn", size, size, size}, Case{"mk", "kn", "mn", 1, 4 * size, 4 * size},
          Case{"bmk", "bkn", "bmn", 16, 16, 16, size},
          Case{"mk", "gkn", "mn", size, size, size, 4}}) {
      const Timeline line = Play(c, kernels, l2_bytes, threads);
      const double each = line.work / static_cast<double>(line.workers);
      passes &= Report(line.workers == 1 || each >= kMinCyclesPerWorker, c, kernels, threads,
                       "cycles for each worker", each);
    }
  }
  return passes;
}

int RunAll() {
  const std::pair<Kernels, int64_t> machines[] = {{CountingKernels<4, 5, 16>("NEON"), 1 << 20},
                                                  {CountingKernels<8, 6, 16>("AVX2"), 1 << 19},
                                                  {CountingKernels<16, 6, 64>("AVX-512"), 1 << 20}};
  bool passes = true;
  for (const auto& [kernels, l2_bytes] : machines) {
    for (const int64_t threads : {16, 64}) {
      passes &= LargeOnesAreBalanced(kernels, l2_bytes, threads);
      passes &= SmallOnesWakeFew(kernels, l2_bytes, threads);
    }
  }
  return passes ? 0 : 1;
}

}  // namespace
}  // namespace jax_gemm::cpu

// NOLINTNEXTLINE(bugprone-exception-escape)
int main() { return jax_gemm::cpu::RunAll(); }
