"""Releases of any size, written by the real store, of code objects that are random bytes."""

import random

from build_farm.model.abi import TypedLaunch
from build_farm.model.arguments import Constant
from build_farm.model.encoding import digest_of, fingerprint
from build_farm.model.release import RELEASE_FORMAT, Ref, Shard, Variant
from build_farm.model.targets import TARGETS
from build_farm.model.variants import Built, Kernel, Origin, Parameter, Resources, Specialization, Toolchain
from build_farm.store.backends.directory import Directory
from build_farm.store.backends.files import FileRemote
from build_farm.store.claims import Claim
from build_farm.store.publish import Objects, publish
from build_farm.store.refs.moves import move_ref


class _Unstaged(Objects):
    def read(self, digest):
        return self.code[digest]


def release(store, *, name="demo", targets=("gfx942", "sm_90"), kernels=2, variants=3, size=300, edits=(), tag=None):
    """Returns the digest. A kernel is edited once for each time that its number is in `edits`."""
    storage, code = FileRemote(Directory(str(store))).create().storage, {}

    def shard(target, number):
        source = fingerprint(number, list(edits).count(number))
        chance, entry = random.Random(source + target), f"k{number}"
        kernel = Kernel("triton", "ops", entry, source, (Parameter("x"), Parameter("BLOCK", True)), {})
        own = []
        for block in range(variants):
            data = chance.randbytes(size)
            code[digest_of(data)] = data
            built = Built(digest_of(data), size, TypedLaunch(entry, 256, 0, (0, 8, 16)), Resources(0, 256, 8, 0, 0))
            own.append(
                Variant(Specialization(("*fp32:16", Constant(block))), built, (Origin(entry, {"BLOCK": block}),))
            )
        return Shard(RELEASE_FORMAT, target, kernel, fingerprint(()), tuple(own))

    shards = [shard(target, number) for target in targets for number in range(kernels)]
    with Claim(storage) as claim:
        objects = _Unstaged(storage, claim)
        objects.code = code
        digest = publish(
            objects,
            name=name,
            toolchains=[Toolchain("triton", "0", fingerprint())],
            targets=[TARGETS[target] for target in targets],
            shards=shards,
            messages={},
            threads=1,
        )[0].digest
        move_ref(objects.store, Ref(name, tag), digest)
    return digest
