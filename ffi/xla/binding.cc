#include "xla/binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <list>
#include <type_traits>
#include <vector>

#include "xla/attributes.h"

namespace jax_gemm {
namespace {

namespace nb = nanobind;

using BufferTypes = std::vector<std::pair<std::string, std::vector<int64_t>>>;

// The source that ReadAttributes wants. It owns the labels that it hands out.
class DictSource {
 public:
  explicit DictSource(nb::dict dict) : dict_(std::move(dict)) {}

  size_t size() const { return dict_.size(); }
  bool Has(const char* name) const { return dict_.contains(name); }

  template <typename T>
  T Get(const char* name) {
    if constexpr (std::is_same_v<T, Labels>) {
      return labels_.emplace_back(nb::cast<std::vector<int32_t>>(dict_[name].attr("tolist")()));
    } else if constexpr (std::is_same_v<T, Epilogue>) {
      const nb::object fields = dict_[name];
      return {.activation = static_cast<Activation>(nb::cast<int32_t>(fields["activation"])),
              .clamp_lo = nb::cast<float>(fields["clamp_lo"]),
              .clamp_hi = nb::cast<float>(fields["clamp_hi"]),
              .gated = nb::cast<bool>(fields["gated"]),
              .aux = nb::cast<bool>(fields["aux"]),
              .derivative = nb::cast<bool>(fields["derivative"]),
              .sum_of = static_cast<SumOf>(nb::cast<int32_t>(fields["sum_of"]))};
    } else {
      return nb::cast<T>(dict_[name]);
    }
  }

 private:
  nb::dict dict_;
  std::list<std::vector<int32_t>> labels_;
};

DType ToDType(const std::string& name) {
  if (name == "float32") return DType::kF32;
  if (name == "bfloat16") return DType::kBF16;
  return name == "float16" ? DType::kF16 : DType::kOther;
}

std::vector<Buffer> ToBuffers(const BufferTypes& types) {
  std::vector<Buffer> buffers;
  for (const auto& [dtype, shape] : types) buffers.push_back({nullptr, ToDType(dtype), shape});
  return buffers;
}

}  // namespace

void DefineBackend(nb::module_& module, XLA_FFI_Handler* handler,
                   Plan (*plan)(const Problem& problem, int64_t max_workspace)) {
  module.attr("SCHEMA_VERSION") = kSchemaVersion;
  module.attr("MAX_AXES") = kMaxAxes;
  module.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("handler") = nb::capsule(reinterpret_cast<void*>(handler));
  module.def("plan", [plan](const nb::dict& attributes, const BufferTypes& operands,
                            const BufferTypes& results, int64_t max_workspace) {
    DictSource source(attributes);
    const Call call{ReadAttributes(source), ToBuffers(operands), ToBuffers(results)};
    return plan(MakeProblem(call), max_workspace);
  });
}

}  // namespace jax_gemm
