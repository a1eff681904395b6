#include "xla/binding.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <type_traits>
#include <vector>

#include "xla/attributes.h"

namespace jax_gemm {
namespace {

namespace nb = nanobind;

using BufferTypes = std::vector<std::pair<std::string, std::vector<int64_t>>>;

// A source for AttributeReader. Spans are views of the NumPy arrays in the dict.
class DictSource {
 public:
  explicit DictSource(nb::dict dict) : dict_(std::move(dict)) {}

  size_t size() const { return dict_.size(); }

  std::optional<nb::object> Find(std::string_view name) const {
    const nb::str key(name.data(), name.size());
    return dict_.contains(key) ? std::optional<nb::object>(dict_[key]) : std::nullopt;
  }

  template <typename T>
  T Get(const nb::object& entry, std::string_view /*name*/) const {
    if constexpr (kIsSpan<T>) {
      const auto values =
          nb::cast<nb::ndarray<typename T::element_type, nb::ndim<1>, nb::c_contig>>(entry, false);
      return {values.data(), values.size()};
    } else if constexpr (std::is_same_v<T, DictSource>) {
      return DictSource(nb::cast<nb::dict>(entry));
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(nb::cast<int32_t>(entry));
    } else {
      return nb::cast<T>(entry);
    }
  }

 private:
  nb::dict dict_;
};

std::vector<Buffer> ToBuffers(const BufferTypes& types) {
  std::vector<Buffer> buffers;
  for (const auto& [dtype, shape] : types) {
    buffers.push_back({.data = nullptr, .dtype = DTypeNamed(dtype), .shape = shape});
  }
  return buffers;
}

template <typename Result>
void DefineOnProblem(nb::module_& module, const char* name,
                     Result (*function)(const Problem&, int64_t, int)) {
  module.def(
      name,
      [function](const nb::dict& attributes, const BufferTypes& operands,
                 const BufferTypes& results, int64_t max_workspace, int capability) {
        const Call call{ReadAttributes(DictSource(attributes)), ToBuffers(operands),
                        ToBuffers(results)};
        return function(MakeProblem(call), max_workspace, capability);
      },
      nb::arg("attributes"), nb::arg("operands"), nb::arg("results"), nb::arg("max_workspace"),
      nb::arg("capability") = 0);
}

}  // namespace

void DefineBackend(nb::module_& module, XLA_FFI_Handler* handler,
                   Plan (*plan)(const Problem& problem, int64_t max_workspace, int capability)) {
  module.attr("SCHEMA_VERSION") = kSchemaVersion;
  module.attr("MAX_AXES") = kMaxAxes;
  module.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("handler") = Capsule(handler);
  DefineOnProblem(module, "plan", plan);
}

void DefineQuestion(nb::module_& module, const char* name,
                    bool (*answer)(const Problem& problem, int64_t max_workspace, int capability)) {
  DefineOnProblem(module, name, answer);
}

}  // namespace jax_gemm
