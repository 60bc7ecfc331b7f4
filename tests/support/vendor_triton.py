"""The installed Triton, laid out as a vendor ships it."""

from pathlib import Path

import triton

SOURCE = Path(triton.__file__).parent


def install(site, *, label="", patched=False, backends=("amd", "nvidia")):
    """Put Triton in the folder `site`. `patched` changes its sources, as a fork does."""
    root = site / "triton"
    root.mkdir(parents=True)
    for item in SOURCE.iterdir():
        if item.name not in ("__init__.py", "__pycache__", "errors.py"):
            (root / item.name).symlink_to(item)
    version = triton.__version__ + label
    (root / "__init__.py").write_text((SOURCE / "__init__.py").read_text().replace(triton.__version__, version))
    (root / "errors.py").write_text((SOURCE / "errors.py").read_text() + ("FORK = True\n" if patched else ""))
    points = "".join(f"{name} = triton.backends.{name}\n" for name in backends)
    (register(site, "triton_rocm", version) / "entry_points.txt").write_text(f"[triton.backends]\n{points}")
    return site


def register(site, distribution, version):
    """Record, as pip does, that a distribution has installed `triton/`."""
    (folder := site / f"{distribution}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
    (folder / "RECORD").write_text("triton/__init__.py,,\n")
    return folder
