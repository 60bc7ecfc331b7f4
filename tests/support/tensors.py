class Tensor:
    """A device tensor of any size, with no memory behind it."""

    def __init__(self, dtype="float32", address=0x10000, size=1024):
        self.dtype, self.address, self.size = dtype, address, size

    def data_ptr(self):
        return self.address

    def ptr_range(self):
        return self.size
