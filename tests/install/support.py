"""Commands as a user runs them: in an environment of their own, outside the checkout."""

import os
import shutil
import subprocess

from tests.conftest import ROOT, unavailable

_OF_THIS_ENVIRONMENT = ("PYTHON", "VIRTUAL_ENV", "WORKBENCH_", "JUPYTER", "GIT_", "CONDA_PREFIX")


def run(*command, cwd, env=None, status=0):
    """Its output. By default it has this process's settings, such as those of package registries."""
    if env is None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THIS_ENVIRONMENT)}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, text=True, timeout=1800, **pipes)
    assert done.returncode == status, done.stdout[-6000:]
    return done.stdout


def bare(prefix, home):
    """Variables under which nothing but the environment in ``prefix`` is found: no Node.js, and no cache."""
    return {"PATH": str(prefix / "bin"), "HOME": str(home), "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}


def offline():
    """What to put before a command for it to have no network but a loopback of its own."""
    if subprocess.run("unshare -rn ip link set lo up", shell=True).returncode:
        unavailable("needs unshare, ip, and unprivileged network namespaces")
    return [shutil.which("unshare"), "-rn", "/bin/sh", "-c", f'{shutil.which("ip")} link set lo up && exec "$@"', "-"]


def make_repository(folder):
    """A repository whose one commit is this checkout as it is now. Returns the names of its files."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        unavailable("needs git, and a clone")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    names = [name for name in listed.split("\0") if (ROOT / name).is_file()]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
        run("git", *settings, *command, cwd=folder)
    return names


def check_quickstart(prefix, home):
    """``workbench init``, then ``workbench run`` with no network. Returns the folder of the notebooks."""
    work, variables = home / "my notebooks", bare(prefix, home)
    run(prefix / "bin/workbench", "init", work, cwd=home, env=variables)
    assert {file.name for file in work.glob("*.ipynb")} >= {"quickstart.ipynb", "train_retro.ipynb"}
    said = run(*offline(), prefix / "bin/workbench", "run", "quickstart.ipynb", cwd=work, env=variables)
    assert "documents=240" in said and "Traceback" not in said
    assert "application/vnd.jupyter.widget-view+json" in (work / "quickstart.out.ipynb").read_text()
    return work
