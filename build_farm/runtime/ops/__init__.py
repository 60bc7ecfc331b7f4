"""`release.op(name)`: a kernel that is called by shape."""
