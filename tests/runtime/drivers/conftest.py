import pytest

from build_farm import api


@pytest.fixture(scope="session")
def code_objects(_built_once, tmp_path_factory):
    """The kernel `scale(x, n)`, compiled for each back end."""
    folder = tmp_path_factory.mktemp("objects")
    api.export("demo", folder, store=_built_once.store)
    return {"hip": min(folder.glob("*.hsaco")).read_bytes(), "cuda": min(folder.glob("*.cubin")).read_bytes()}
