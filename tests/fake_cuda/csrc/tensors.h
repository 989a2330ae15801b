// Making device tensors, seeing them as CPU tensors, and telling the race detector of their use.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include "runtime.h"

namespace fake_cuda {

using at::Tensor;

// While it lives, the CPU operators that this thread calls do a device kernel's work. Autograd, autocast, Python's
// dispatch modes and the race detector have seen that kernel, and must not see them.
struct InsideKernel {
  static inline thread_local int depth = 0;
  c10::impl::ExcludeDispatchKeyGuard hidden{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};

  InsideKernel() { depth++; }
  ~InsideKernel() { depth--; }
};

// A tensor that is laid out in `storage` as `like` is in its own.
inline Tensor tensor_over(c10::Storage storage, const Tensor& like) {
  auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  result._set_conj(like.is_conj());
  result._set_neg(like.is_neg());
  return result;
}

// A CPU tensor over the same memory, which it does not keep alive.
inline Tensor host_view(const Tensor& tensor) {
  c10::DataPtr data(tensor.storage().mutable_data(), c10::kCPU);
  return tensor_over({{}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true}, tensor);
}

inline Bytes bytes_of(const Tensor& tensor) {
  int64_t extent = 1, outermost = -1, item = tensor.element_size();
  for (int64_t dim = 0; dim < tensor.dim(); dim++) {
    extent += (tensor.size(dim) - 1) * tensor.stride(dim);
    if (tensor.size(dim) > 1 && (outermost < 0 || tensor.stride(dim) > tensor.stride(outermost))) outermost = dim;
  }
  auto begin = reinterpret_cast<int64_t>(tensor.storage().data()) + tensor.storage_offset() * item;
  Bytes bytes{begin, begin + extent * item};
  int64_t period = outermost < 0 ? 0 : tensor.stride(outermost);
  int64_t width = outermost < 0 ? 0 : extent - (tensor.size(outermost) - 1) * period;
  if (width < period) bytes = {bytes.begin, bytes.end, period * item, width * item};
  return bytes;
}

// One kernel on a stream, or without a stream one operator of the host.
struct Launch {
  std::string operation;
  Stream* stream = nullptr;

  static Launch on_card(c10::DeviceIndex card, const std::string& operation) {
    use_driver();
    raise_late_error();
    Lock lock(state_mutex);
    Stream& stream = current_stream(card);
    stream.launch_kernel();
    return {operation, &stream};
  }

  // Raises if this use of the tensor races with another. Otherwise the tensor's data is in place afterwards.
  void uses(const Tensor& tensor, bool writes, std::shared_ptr<LateWrite> late_write = nullptr) const {
    if (!tensor.numel() || !tensor.has_storage() || tensor._is_zerotensor()) return;
    Bytes bytes = bytes_of(tensor);
    LateWrites needed;
    {
      Lock lock(state_mutex);
      auto& allocations = tensor.is_cuda() ? device_allocations : pinned_allocations;
      Allocation* allocation = allocation_at(allocations, reinterpret_cast<void*>(bytes.begin));
      TORCH_CHECK(allocation || !tensor.is_cuda(), "CUDA error: an illegal memory access in ", operation);
      if (!allocation) return;
      int64_t kernel = stream ? stream->clock.of(stream) : 0;
      allocation->accesses.add({operation, bytes, writes, stream, kernel, late_write}, needed);
    }
    for (auto& write : needed) write->complete();
  }
};

// New device memory on the current card, with the bytes that a CPU kernel has written to `from`.
inline c10::Storage uploaded(const c10::Storage& from) {
  c10::Storage storage({}, from.nbytes(), &device_allocator, true);
  if (from.nbytes()) memcpy(storage.mutable_data(), from.data(), from.nbytes());
  return storage;
}

inline void replace_memory(const c10::Storage& storage, c10::Storage other) {
  storage.set_data_ptr_noswap(std::move(other.mutable_data_ptr()));
  storage.set_nbytes(other.nbytes());
}

// `bytes` is a whole storage as a tensor of bytes.
inline void resize_storage(const Tensor& bytes, int64_t size) {
  c10::DeviceGuard guard(bytes.device());
  Tensor resized = at::empty({size}, bytes.options());
  if (int64_t kept = std::min(size, bytes.numel())) resized.narrow(0, 0, kept).copy_(bytes.narrow(0, 0, kept));
  replace_memory(bytes.storage(), resized.storage());
}

inline Tensor empty(
    at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(*device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(
    at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, c10::dtype_or_default(dtype));
}

inline Tensor& set_to_nothing(Tensor& tensor) {
  return at::native::set_tensor_(tensor, at::empty({0}, tensor.options()));
}

inline void record_stream(Tensor& tensor, c10::Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

// These operators touch no data.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_", set_to_nothing);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
}

}  // namespace fake_cuda
