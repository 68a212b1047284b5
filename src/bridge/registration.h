// What the extension registers with PyTorch when it is imported. Nothing is ever unregistered.
#pragma once

namespace quickmatch::bridge {

// device/
void register_device(bool replaces_stub);
void replace_default_generator();

// python/
void install_process_hooks();

// kernels/
void register_allocation_kernels();
void register_view_kernels();
void register_copy_kernels();

// overrides/
void register_view_autograd();
void register_linear_autograd();
void register_recurrent_layers();
void register_attention();
void register_grouped_mm();
void register_histc();
void register_fft();
void register_autocast();
void register_own_operators();

// sparse/
void register_sparse_kernels();

// dispatch/. This comes last, because it covers the operators that still have no kernel.
void register_operator_kernels();

}  // namespace quickmatch::bridge
