"""The kinds of entry. To add one, write its module and register it here."""

from build_farm.manifest.entries import call, kernel, op, prebuilt, recording, source

# An entry has the first kind whose key it holds.
KINDS = {
    "kernel": kernel.KIND,
    "call": call.KIND,
    "objects": prebuilt.KIND,
    "source": source.KIND,
    "recording": recording.KIND,
    "op": op.KIND,
}
