"""The virtual GPU: every usual way to ask about a GPU, answered for a target. `emulation` installs it."""

# Neither torch.compile nor TorchScript can run on it. With these variables, their functions run as they are written.
EAGER_TORCH = {"TORCH_COMPILE_DISABLE": "1", "PYTORCH_JIT": "0"}
