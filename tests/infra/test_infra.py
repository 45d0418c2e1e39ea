"""What can be checked of infra/ with no Docker engine, cluster or scheduler."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from ratchet import load_recipe
from ratchet.runtime.gpus import ROLES, assign_gpus
from tests.support.processes import unavailable, wait_for

ROOT = Path(__file__).parents[2]
INFRA = ROOT / "infra"
PASSWORDS = {"POSTGRES_PASSWORD": "one", "PREFECT_PASSWORD": "two", "S3_SECRET_KEY": "three"}


def tool(name):
    return shutil.which(name) or unavailable(f"{name} is not on PATH; `make test-slow` installs it")


def compose(*files, **variables):
    options = [f"--file={INFRA / name}" for name in ("compose.yaml", *files)]
    command = [tool("docker-compose"), f"--env-file={INFRA / '.env.example'}", *options, "config", "--format=json"]
    return subprocess.run(command, env={"HOME": str(Path.cwd())} | variables, capture_output=True, text=True)


def program(name, body):
    Path(name).write_text(f"#!/bin/bash\n{body}\n")
    Path(name).chmod(0o755)


@pytest.mark.slow
@pytest.mark.parametrize("missing", PASSWORDS)
def test_compose_has_no_default_password(missing):
    result = compose(**{name: value for name, value in PASSWORDS.items() if name != missing})
    assert result.returncode and missing in result.stderr


@pytest.mark.slow
def test_compose_publishes_on_loopback_only_and_runs_the_tested_prefect():
    services = json.loads(compose("compose.cuda.yaml", **PASSWORDS).stdout)["services"]
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {"127.0.0.1"}
    assert services["worker"]["build"]["args"]["DEVICE"] == "cuda"
    version = services["prefect"]["image"].partition(":")[2].partition("-")[0]
    assert f"prefect=={version}" in (ROOT / "constraints.txt").read_text().split()


def test_the_image_is_given_all_that_the_wheel_is_built_from_and_no_more():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = {folder.partition("/")[0] for folder in project["tool"]["setuptools"]["package-dir"].values()}
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    let_in = {line[1:] for line in lines if line.startswith("!")}
    files = [project["project"]["readme"], *project["project"]["license-files"]]
    assert "*" in lines and let_in == {*folders, *files, "pyproject.toml", "constraints.txt"}


def test_prefect_accepts_the_kubernetes_template_and_fills_in_the_gpus():
    import jsonschema
    from prefect.server.schemas.actions import WorkPoolCreate
    from prefect.utilities.templating import apply_values

    template = json.loads((INFRA / "kubernetes-gpu-pool.json").read_text())
    WorkPoolCreate(name="gpu", type="kubernetes", base_job_template=template)
    values = {name: each["default"] for name, each in template["variables"]["properties"].items() if "default" in each}
    jsonschema.validate(values, template["variables"])
    job = apply_values(template["job_configuration"], values | {"gpus": 8})["job_manifest"]
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 8


def test_the_kuberay_job_names_a_valid_recipe_that_fills_its_nodes_and_the_tested_ray():
    job = yaml.safe_load((INFRA / "kuberay.yaml").read_text())["spec"]
    _, _, name, *options = job["entrypoint"].split()
    recipe = load_recipe(name, [value for flag, value in itertools.pairwise(options) if flag == "--set"])
    [group] = job["rayClusterSpec"]["workerGroupSpecs"]
    gpus = group["replicas"] * int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    layout = assign_gpus(recipe, ROLES, [str(index) for index in range(gpus)])
    assert recipe.ray.gpus == layout.ranks == layout.replicas == gpus
    assert f"ray=={job['rayClusterSpec']['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.slow
def test_the_slurm_script_passes_shellcheck():
    subprocess.run([tool("shellcheck"), INFRA / "ratchet.sbatch"], check=True)


@pytest.mark.parametrize("out_of_time", [True, False])
def test_a_slurm_job_is_requeued_after_its_run_has_stopped_but_not_if_it_fails(out_of_time):
    stop = "trap 'echo stopped >>log; exit 130' TERM"
    program("ratchet", f'{stop}; echo "$2" >>log; until [ -e fail ]; do sleep 0.05; done; exit 1')
    program("scontrol", 'echo "$@" >>log')
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    with subprocess.Popen([INFRA / "ratchet.sbatch", "my recipe.yaml"], env=environment) as job:
        try:
            wait_for(Path("log").exists)
            job.send_signal(signal.SIGUSR1) if out_of_time else Path("fail").touch()
            assert job.wait(30) == (0 if out_of_time else 1)
        finally:
            Path("fail").touch()
    assert Path("log").read_text().splitlines() == ["my recipe.yaml", *(["stopped", "requeue 7"] * out_of_time)]


def test_a_preempted_slurm_job_waits_until_its_run_has_stopped():
    stop = "trap 'sleep 0.2; echo \"stopped within $RATCHET_PREEMPTION_SECONDS\" >>log; exit 143' TERM"
    program("ratchet", f"{stop}; touch log; until [ -e over ]; do sleep 0.05; done")
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    with subprocess.Popen([INFRA / "ratchet.sbatch", "recipe.yaml"], env=environment) as job:
        try:
            wait_for(Path("log").exists)
            job.terminate()
            assert (job.wait(30), Path("log").read_text()) == (143, "stopped within 100\n")
        finally:
            Path("over").touch()
