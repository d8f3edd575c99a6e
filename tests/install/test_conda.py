import shutil

import pytest

from tests.conftest import unavailable
from tests.install.support import check_quickstart, make_repository, run
from tests.support import scratch_folder


@pytest.mark.slow
def test_the_environment_file_runs_the_quickstart(tmp_path):
    if not (tool := shutil.which("micromamba") or shutil.which("conda")):
        unavailable("needs micromamba or conda on PATH")
    make_repository(clone := tmp_path / "clone")
    with scratch_folder(7) as conda:
        prefix = conda / "environment"
        variables = [f"CONDA_PKGS_DIRS={conda / 'pkgs'}", f"MAMBA_ROOT_PREFIX={conda}", "CONDA_OVERRIDE_CUDA="]
        variables += ["CONDA_REGISTER_ENVS=false", "MAMBA_COMPILE_PYC=false"]
        run("env", *variables, tool, "env", "create", "--yes", "-p", prefix, "-f", "environment.yml", cwd=clone)
        # pip must be content with conda's torch: its own would bring gigabytes of CUDA.
        installers = {file.parent.name: file.read_text() for file in prefix.glob("lib/*/site-packages/*/INSTALLER")}
        by_pip = [name for name, installer in installers.items() if installer.strip() == "pip"]
        assert any(name.startswith("retro_workbench-") for name in by_pip)
        assert not [name for name in by_pip if name.startswith(("torch-", "nvidia_", "triton-", "cuda_"))]
        check_quickstart(prefix, tmp_path)
