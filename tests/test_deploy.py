"""The workflow, the Kubernetes manifest and the image's entry point in deploy/, run with folders for buckets."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.project import REPOSITORY, SCALE, SCALE_ENTRY, Project

WORKFLOW = REPOSITORY / "deploy/github-workflow.yml"
ENTRY_POINT = REPOSITORY / "deploy/fetch-and-verify"


def shell(project, *command, expect=0, **env):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {"PATH": path} | {name: str(value) for name, value in env.items()}
    done = subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout + done.stderr


def run_job(project, name, from_fork=False, **values):
    """The job's build-farm steps on a fresh runner. Each gets only the variables that the workflow gives it."""
    workflow = yaml.safe_load(WORKFLOW.read_text())
    values = {"MANIFEST": "demo.yaml", "RELEASE": "demo", "CACHE": "cache", "REMOTE": "remote"} | values
    shutil.rmtree(project.store, ignore_errors=True)
    said = ""
    for step in workflow["jobs"][name]["steps"]:
        is_skipped = f"full_name {'==' if from_fork else '!='} github.repository" in step.get("if", "")
        if "build-farm" in step.get("run", "") and not is_skipped:
            env = {name: values.get(name, value) for name, value in (workflow["env"] | step.get("env", {})).items()}
            said += shell(project, "bash", "-e", "-c", step["run"], GITHUB_SHA="c0ffee", **env)
    return said


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("published"))
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY)
    project.run("keygen", "ci")
    project.shards = [run_job(project, "shard", SHARD=f"{number}/2") for number in (1, 2)]
    project.said = run_job(project, "publish", BUILD_FARM_SIGNING_KEY=(project.folder / "ci.key").read_text())
    return project


def test_the_workflow_passes_actionlint():
    actionlint = shutil.which("actionlint") or shutil.which("actionlint", path=REPOSITORY / ".tools/s3/bin")
    if not actionlint:
        pytest.skip("actionlint is neither on PATH nor in .tools/s3/bin")
    done = subprocess.run([actionlint, WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_shards_leave_the_publishing_job_nothing_to_compile(published):
    assert all("1 built" in said for said in published.shards)
    assert "0 built, 2 cached" in published.said
    assert {tag["ref"] for tag in published.json("tags", "--store", "remote")["tags"]} == {"demo", "demo:c0ffee"}


def test_a_pull_request_reads_the_cache_and_adds_nothing(published):
    before = sorted((published.folder / "cache").rglob("*"))
    published.manifest(SCALE_ENTRY.replace("64, 128", "64, 128, 256"))
    assert "1 built, 2 cached" in run_job(published, "check")
    assert sorted((published.folder / "cache").rglob("*")) == before


def test_an_unset_bucket_is_an_error_except_in_a_pull_request_from_a_fork(published):
    with pytest.raises(AssertionError, match="the s3:// URL has no bucket"):
        run_job(published, "check", CACHE="s3:///cache")
    assert " built, 0 cached" in run_job(published, "check", from_fork=True, CACHE="s3:///cache")


def test_the_init_container_fetches_only_what_a_trusted_key_signed(published, tmp_path):
    pod = yaml.safe_load((REPOSITORY / "deploy/kubernetes.yaml").read_text())["spec"]["template"]["spec"]
    ours = {"serving": "demo", "s3://kernels/releases": "remote"}
    command = [ENTRY_POINT, *(ours.get(argument, argument) for argument in pod["initContainers"][0]["args"])]
    store = {"BUILD_FARM_STORE": tmp_path / "store"}
    published.run("keygen", "stranger")
    assert "is refused" in shell(published, *command, expect=3, BUILD_FARM_TRUSTED_KEYS="stranger.pub", **store)
    assert "2 code objects: all intact" in shell(published, *command, BUILD_FARM_TRUSTED_KEYS="ci.pub", **store)


@pytest.mark.parametrize("arguments", [[], ["--from", "remote", "demo"], ["demo", "--from", "remote", "--store=other"]])
def test_the_entry_point_refuses_arguments_with_which_it_would_verify_something_else(project, arguments):
    assert shell(project, ENTRY_POINT, *arguments, expect=2).startswith("usage: fetch-and-verify REF")
