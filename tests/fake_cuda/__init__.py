"""A stand-in CUDA device for torch's CPU build: four cards, made of host memory and CPU kernels.

Tensors on them are ordinary CUDA tensors with real values, so `Trainer(accelerator="cuda")` and "nccl" take the
branches that they take on GPUs.

    python tests/fake_cuda/run.py python train.py  # FAKE_CUDA_CARDS and FAKE_CUDA_MEMORY (bytes) change the cards

A test runs on it if it has `@pytest.mark.cuda`, and must not use the device before it forks its ranks. g++ builds the
library on first use, into ~/.cache/lightning_mp. The tests are skipped without g++, with a CUDA build of torch, or if
the library does not compile against another torch than the Makefile's.

- Mixing devices raises, and so does using the device in a fork of a process that has used it.
- Fresh memory is NaN. The statistics are exact. Beyond `cards.set_capacity(bytes)` it raises `torch.OutOfMemoryError`.
- Vector clocks find each use of a stream, an event, pinned memory or a collective that lacks a wait, and each tensor
  that is freed without `record_stream`. `query()` first says no, and then yes.
- `log.synchronisations` and `log.collectives` list each of those, with its line.
- Attention picks the flash, memory-efficient or math kernel by a GPU's main rules. The first two draw their own masks.

It has no Triton, cuDNN, CUDA graphs, fragmentation or workspaces. Its "nccl" is gloo, and its times mean nothing.

Importing this package changes nothing. `install.py` adds the device, and must run before torch is imported.
"""
