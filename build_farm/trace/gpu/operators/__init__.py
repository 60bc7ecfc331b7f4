"""The virtual GPU's tensors, and what torch's operators do to them."""
