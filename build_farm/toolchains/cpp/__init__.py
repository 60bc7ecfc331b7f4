"""What the C++ toolchains, `clang` and `nvrtc`, share."""
