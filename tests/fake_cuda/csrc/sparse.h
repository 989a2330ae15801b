// Sparse COO tensors, which an embedding's gradient may be. Each consists of two dense tensors: indices and values.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/copy_sparse_to_sparse_native.h>

#include "tensors.h"

namespace fake_cuda {

inline Tensor new_sparse(c10::DispatchKey key, const Tensor& like) {
  return at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), like.dtype());
}

// `to` gets the shape of `from`, and its indices and values as `convert` returns them.
inline void fill_sparse(const Tensor& to, const Tensor& from, const std::function<Tensor(const Tensor&)>& convert) {
  auto source = static_cast<at::SparseTensorImpl*>(from.unsafeGetTensorImpl());
  auto target = static_cast<at::SparseTensorImpl*>(to.unsafeGetTensorImpl());
  bool allowed_changes = target->allow_tensor_metadata_change();
  target->set_allow_tensor_metadata_change(true);
  target->raw_resize_(source->sparse_dim(), source->dense_dim(), from.sizes());
  target->set_indices_and_values_unsafe(convert(source->indices()), convert(source->values()));
  target->set_coalesced(source->coalesced());
  target->set_allow_tensor_metadata_change(allowed_changes);
}

// These take tensors of two devices, and copy the dense parts.
TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  library.impl("copy_", at::native::copy_sparse_wrapper_);
  library.impl("copy_sparse_to_sparse_", at::native::copy_sparse_);
}

}  // namespace fake_cuda
