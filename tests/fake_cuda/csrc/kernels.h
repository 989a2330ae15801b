// Every other operator: its CPU kernel runs on host views of the arguments, after CUDA's checks.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "sparse.h"
#include "tensors.h"

namespace fake_cuda {

inline std::string name_of(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.substr(name.find("::") + 2);
}

// Spaces separate the names.
inline bool is_among(std::string_view name, std::string_view names) {
  for (size_t at = names.find(name); at != names.npos; at = names.find(name, at + 1)) {
    size_t end = at + name.size();
    if ((at == 0 || names[at - 1] == ' ') && (end == names.size() || names[end] == ' ')) return true;
  }
  return false;
}

// Replaces each tensor in an argument or result, which may be a list or a list of lists, by `function(tensor)`.
inline c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& each : value.toListRef()) mapped.push_back(map_tensors(each, function));
  return mapped;
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline bool touches_data(const c10::OperatorHandle& op) {
  const auto& results = op.schema().returns();
  bool is_view = results.size() == 1 && results[0].alias_info() && !is_written(results[0]);
  return !is_view && !is_among(name_of(op), "resize_ set_ is_set_to");
}

// One call of an operator on device tensors.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack) : op(op), stack(stack), name(name_of(op)) {}

  void run(c10::DispatchKey host_key) {
    InsideKernel inside;
    bool synchronises = waits_for_the_device();
    move_arguments_to_the_host();
    std::optional<c10::DeviceGuard> guard;
    if (touches_data(op)) {
      guard.emplace(*device);
      launch = Launch::on_card(current_card, name);
      for (auto& view : views) launch->uses(view.on_device, view.is_written);
    } else if (name == "resize_") {
      guard.emplace(*device);
    }
    {
      std::optional<DrawFromCard> drawing;
      if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
      std::optional<at::ScalarType> dtype = widen_arguments();
      op.redispatchBoxed(c10::DispatchKeySet(host_key), &stack);
      if (dtype) stack.back() = stack.back().toTensor().to(*dtype);
    }
    for (auto& view : views)
      if (view.is_written) follow_resizing(view);
    for (auto& view : sparse_views)
      if (view.is_written) fill_sparse(view.on_device, view.on_host, [&](auto& part) { return on_device(part); });
    for (size_t i = stack.size() - op.schema().returns().size(); i < stack.size(); i++)
      stack[i] = map_tensors(stack[i], [&](const Tensor& result) { return on_device(result); });
    if (synchronises) synchronise_current_stream(current_card, name);
  }

 private:
  struct View {
    Tensor on_device, on_host;
    bool is_written;
  };

  const c10::OperatorHandle& op;
  torch::jit::Stack& stack;
  const std::string name;
  std::vector<View> views, sparse_views;  // The indices and values of a sparse tensor are among the former.
  std::optional<c10::Device> device;
  std::optional<Launch> launch;

  c10::IValue& argument(size_t i) { return stack[stack.size() - op.schema().arguments().size() + i]; }

  bool takes_indices() const { return is_among(name, "index _index_put_impl_"); }

  // A GPU's kernel does so where the result is a Python value or its shape depends on the data, and where it has to
  // copy indices from the host.
  bool waits_for_the_device() {
    if (name == "repeat_interleave") return argument(1).isNone();  // its `output_size`
    if (!takes_indices())
      return is_among(
          name, "_local_scalar_dense equal nonzero masked_select bincount _unique _unique2 unique_dim "
                "unique_consecutive unique_dim_consecutive _coalesce");
    bool has_mask = false, has_host_index = false;
    map_tensors(argument(1), [&](const Tensor& index) {
      has_mask |= index.scalar_type() == at::kBool;
      has_host_index |= index.is_cpu();
      return index;
    });
    bool is_masked_fill = name != "index" && argument(2).toTensor().is_cpu() && !argument(3).toBool();
    return has_host_index || (has_mask && !is_masked_fill);
  }

  void move_arguments_to_the_host() {
    bool has_host_tensor = false;
    for (size_t i = 0; i < op.schema().arguments().size(); i++) {
      c10::IValue& value = argument(i);
      bool writes = is_written(op.schema().arguments()[i]), is_index = i == 1 && takes_indices();
      if (value.isDevice()) {
        device = value.toDevice();
        value = c10::Device(c10::kCPU);
      } else if (value.isGenerator()) {
        value = cpu_generator_of(value.toGenerator());
      } else {
        value = map_tensors(value, [&](const Tensor& tensor) {
          // A GPU's kernel takes indices and scalars from the host, and nothing else.
          has_host_tensor |= !tensor.is_cuda() && !is_index && (tensor.dim() > 0 || writes);
          return tensor.is_cuda() ? on_host(tensor, writes) : tensor;
        });
      }
    }
    TORCH_CHECK(!has_host_tensor, "Expected all tensors to be on the same device, but found cuda and cpu in ", name);
  }

  Tensor on_host(const Tensor& tensor, bool writes) {
    TORCH_CHECK(
        !device || *device == tensor.device(),
        "Expected all tensors to be on the same device, but found ", *device, " and ", tensor.device(), " in ", name);
    device = tensor.device();
    if (tensor.is_sparse()) {
      Tensor host = new_sparse(c10::DispatchKey::SparseCPU, tensor);
      fill_sparse(host, tensor, [&](auto& part) { return on_host(part, writes); });
      return sparse_views.emplace_back(View{tensor, host, writes}).on_host;
    }
    for (auto& view : views)
      if (view.on_device.is_same(tensor)) {
        view.is_written |= writes;
        return view.on_host;
      }
    return views.emplace_back(View{tensor, host_view(tensor), writes}).on_host;
  }

  // A few kernels of a GPU take dtypes that the CPU's refuse or are slow at. Returns the dtype for the result.
  std::optional<at::ScalarType> widen_arguments() {
    if (!op.operator_name().overload_name.empty()) return {};
    if (is_among(name, "_softmax _log_softmax") && argument(2).toBool()) {  // `half_to_float`
      argument(0) = argument(0).toTensor().to(at::kFloat);
      argument(2) = false;
    } else if (is_among(name, "_softmax_backward_data _log_softmax_backward_data")) {
      return std::exchange(argument(3), argument(0).toTensor().scalar_type()).toScalarType();
    } else if (name == "histc" && !argument(0).toTensor().is_floating_point()) {
      return std::exchange(argument(0), argument(0).toTensor().to(at::kDouble)).toTensor().scalar_type();
    } else if (is_among(name, "mm addmm bmm") && at::isReducedFloatingType(argument(0).toTensor().scalar_type())) {
      // Tensor cores add in float32 too, and many CPUs are very slow at 16-bit products.
      at::ScalarType dtype = argument(0).toTensor().scalar_type();
      for (size_t i = 0; i < (name == "addmm" ? 3 : 2); i++) {
        TORCH_CHECK(argument(i).toTensor().scalar_type() == dtype, name, " expected its operands to have one dtype");
        argument(i) = argument(i).toTensor().to(at::kFloat);
      }
      return dtype;
    }
    return {};
  }

  // The kernel may have resized an `out` argument, whose view then has memory of its own.
  void follow_resizing(const View& view) {
    const Tensor &host = view.on_host, &tensor = view.on_device;
    if (host.storage().data() != tensor.storage().data()) replace_memory(tensor.storage(), uploaded(host.storage()));
    if (host.sizes() == tensor.sizes() && host.strides() == tensor.strides()) return;
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    if (launch) launch->uses(tensor, true);
  }

  Tensor on_device(const Tensor& result) {
    if (result.is_sparse()) {
      for (auto& view : sparse_views)
        if (view.on_host.is_same(result)) return view.on_device;
      Tensor tensor = new_sparse(c10::DispatchKey::SparseCUDA, result);
      fill_sparse(tensor, result, [&](auto& part) { return on_device(part); });
      return tensor;
    }
    for (auto& view : views)
      if (view.on_host.is_same(result)) return view.on_device;
    for (auto& view : views)
      if (view.on_host.is_alias_of(result)) return tensor_over(view.on_device.storage(), result);
    Tensor tensor = tensor_over(uploaded(result.storage()), result);
    launch->uses(tensor, true);
    return tensor;
  }
};

template <c10::DispatchKey host_key>
void run_on_card(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Call(op, *stack).run(host_key);
}

inline c10::DispatchKeySet below_backend_select(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

inline bool has_pinned_memory() {
  Lock lock(state_mutex);
  return !pinned_allocations.empty();
}

// An operator of the host must not touch pinned memory that a card is still copying.
inline void check_host_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = below_backend_select(keys);
  if (!InsideKernel::depth && keys.highestPriorityTypeId() == c10::DispatchKey::CPU && has_pinned_memory()) {
    const auto& arguments = op.schema().arguments();
    for (size_t i = 0; i < arguments.size(); i++)
      map_tensors((*stack)[stack->size() - arguments.size() + i], [&](const Tensor& tensor) {
        Launch{name_of(op)}.uses(tensor, is_written(arguments[i]));
        return tensor;
      });
  }
  op.redispatchBoxed(keys, stack);
}

inline std::vector<c10::OperatorHandle> operators_of(const std::string& prefix) {
  std::vector<c10::OperatorHandle> found;
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames())
    if (name.name.starts_with(prefix)) found.push_back(*c10::Dispatcher::singleton().findOp(name));
  return found;
}

// A fallback would rank below a composite kernel, which a GPU does not run where the operator has a kernel of its own.
template <c10::DispatchKey host_key>
void serve_operators(torch::Library& library, c10::DispatchKey key) {
  for (const auto& op : operators_of("aten::"))
    if (op.hasKernelForDispatchKey(host_key) && !op.hasKernelForDispatchKey(key))
      library.impl(
          toString(op.operator_name()).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_card<host_key>>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  serve_operators<c10::DispatchKey::CPU>(library, c10::DispatchKey::CUDA);
  // These composite kernels would choose among the convolutions that only a GPU has.
  for (const char* name : {"convolution", "_convolution", "convolution_backward"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_card<c10::DispatchKey::CPU>>());
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  serve_operators<c10::DispatchKey::SparseCPU>(library, c10::DispatchKey::SparseCUDA);
}

// This serves the CPU kernels that are registered later, such as those of ../kernels.py.
TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_card<c10::DispatchKey::CPU>>());
}

// Every call passes the key BackendSelect just before its kernel, and only factory functions make use of it.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  for (const auto& op : operators_of("aten::")) {
    bool is_host_kernel = op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || name_of(op) == "copy_";
    if (is_host_kernel && touches_data(op) && !op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect))
      library.impl(
          toString(op.operator_name()).c_str(), torch::CppFunction::makeFromBoxedFunction<&check_host_operator>());
  }
}

}  // namespace fake_cuda
