import compileall
import os
import signal
from importlib.metadata import version

import pytest
from hypothesis import settings

from tests.support import registries, servers
from tests.support.project import REPOSITORY, SCALE, SCALE_ENTRY, Project
from tests.support.stand_ins import Recorder, compile_stand_in

pytest_plugins = ["tests.support.skips"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
for name in [
    name
    for name in os.environ
    if name.startswith(("AWS_", "BUILD_FARM_TRUSTED", "BUILD_FARM_SIGNING", "BUILD_FARM_REQUIRE"))
]:
    del os.environ[name]
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.devnull} | servers.CREDENTIALS

# A shell starts a background job with SIGINT ignored. Children inherit that, so no test could interrupt one.
# They do not inherit a handler.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda number, frame: None)


def pytest_configure(config):
    """The tests start about a thousand processes, which must not each compile the package if Python writes no .pyc."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(REPOSITORY / "build_farm", quiet=2)


def pytest_collection_modifyitems(config, items):
    """Deselect liger-kernel's layers on gfx1250 under Triton 3.6, which cannot assemble their many arguments."""
    if version("triton").startswith("3.6."):
        unsupported = [item for item in items if item.name.endswith("[layers-gfx1250]")]
        config.hook.pytest_deselected(items=unsupported)
        items[:] = [item for item in items if item not in unsupported]


@pytest.fixture(scope="session", autouse=True)
def _private_cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["DOCKER_CONFIG"] = str(tmp_path_factory.mktemp("docker"))


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def _built_once(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"))
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY, targets="gfx942, sm_90")
    project.report = project.build()
    return project


@pytest.fixture
def built(_built_once, project):
    """A copy of a project whose `scale` kernel is built, in two configs, for gfx942 and sm_90."""
    return project.copied_from(_built_once)


@pytest.fixture(scope="session")
def hip_library(tmp_path_factory):
    return compile_stand_in("hip_stand_in.c", "amd", tmp_path_factory.mktemp("hip") / "libamdhip64.so")


@pytest.fixture(scope="session")
def cuda_library(tmp_path_factory):
    return compile_stand_in("cuda_stand_in.c", "nvidia", tmp_path_factory.mktemp("cuda") / "libcuda.so.1")


@pytest.fixture
def _recorder(tmp_path, monkeypatch):
    (tmp_path / "driver").mkdir()
    monkeypatch.setenv("STAND_IN_DIR", str(tmp_path / "driver"))
    return Recorder(tmp_path / "driver")


@pytest.fixture
def hip(hip_library, _recorder, monkeypatch):
    """This process and its children see one gfx942."""
    monkeypatch.setenv("BUILD_FARM_HIP_LIBRARY", str(hip_library))
    monkeypatch.setenv("TRITON_LIBHIP_PATH", str(hip_library))
    monkeypatch.setenv("STAND_IN_ARCH", "gfx942:sramecc+:xnack-")
    return _recorder


@pytest.fixture
def cuda(cuda_library, _recorder, monkeypatch):
    """This process and its children see one sm_90."""
    monkeypatch.setenv("BUILD_FARM_CUDA_LIBRARY", str(cuda_library))
    return _recorder


@pytest.fixture(scope="session")
def _rocm_library(tmp_path_factory):
    """FlyDSL's runtime is linked against this name and symbol version."""
    folder = tmp_path_factory.mktemp("rocm")
    (folder / "versions").write_text("hip_4.2 { global: *; };")
    flags = f"-Wl,-soname,libamdhip64.so.7,--version-script={folder / 'versions'}"
    return compile_stand_in("hip_stand_in.c", "amd", folder / "libamdhip64.so.7", flags)


@pytest.fixture
def rocm(_rocm_library, _recorder, monkeypatch, tmp_path):
    """Children see one gfx950, and no other part of ROCm."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(_rocm_library.parent), prepend=os.pathsep)
    monkeypatch.setenv("BUILD_FARM_HIP_LIBRARY", str(_rocm_library))
    monkeypatch.setenv("STAND_IN_ARCH", "gfx950:sramecc+:xnack-")
    monkeypatch.setenv("ROCM_PATH", "/nowhere")
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path / "flydsl-cache"))
    monkeypatch.setenv("FLYDSL_AUTOTUNE_CACHE_DIR", str(tmp_path / "flydsl-winners"))
    return _recorder


@pytest.fixture(scope="session")
def moto_server():
    with servers.moto() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    if not servers.find_tool("minio"):
        pytest.skip("needs a real S3 server: .ci/run installs MinIO in .tools/s3")
    with servers.minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def registry_server(tmp_path_factory):
    if not servers.find_tool("docker-registry"):
        pytest.skip("needs a real container registry: .ci/run installs one in .tools/registry")
    with registries.registry(tmp_path_factory.mktemp("registry")) as host:
        yield host


@pytest.fixture
def repository(registry_server):
    """The URL of a new repository in an open registry."""
    return registries.new_repository(registry_server)


@pytest.fixture
def bucket(request, monkeypatch):
    """A store's URL in a new bucket of moto's server, or of MinIO under `@on_both_servers`."""
    endpoint = request.getfixturevalue(f"{getattr(request, 'param', 'moto')}_server")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    return f"s3://{servers.new_bucket(endpoint)}/farm"


@pytest.fixture
def proxy(bucket, monkeypatch):
    """A proxy in front of `bucket`, which counts requests and injects faults."""
    with servers.Proxy(os.environ["AWS_ENDPOINT_URL"]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
