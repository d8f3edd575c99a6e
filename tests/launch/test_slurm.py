"""The shipped sbatch file, unchanged, on a real SLURM."""

import sys

import numpy as np
import pytest

import workbench as wb
from tests.conftest import ROOT
from tests.launch.slurm import cluster
from tests.train.support import assert_same_curves, fit_here, wait_for
from workbench import notebook

pytestmark = pytest.mark.slow

SBATCH = ROOT / "notebooks/parameters/notebook.sbatch"


@pytest.fixture(scope="module")
def slurm():
    with cluster() as started:
        yield started


def submit(slurm, folder, name, *options, **parameters):
    pairs = [part for pair in parameters.items() for part in ("-p", *pair)]
    return slurm("sbatch", "--parsable", *options, SBATCH, name, *pairs, cwd=folder)


def test_a_signalled_job_requeues_itself_and_gives_the_losses_of_an_unbroken_run(slurm, tmp_path):
    out, sizes = tmp_path / "my run", {"layers": 1, "hidden": 32, "heads": 4}
    settings = {"train_steps": 300, "global_batch_size": 4, "seq_length": 16, "lr": 1e-3, "warmup_steps": 2}
    settings |= {"log_every": 1, "val_every": 0, "save_every": 0}
    job = submit(slurm, tmp_path, "train_gpt", "--nodes=2", out=out, dp=2, device="cpu", **sizes, **settings)
    log = tmp_path / f"slurm-{job}.out"

    def has_begun():
        assert slurm.job(job)["JobState"] in ("PENDING", "RUNNING"), log.read_text()
        return (out / "run/status.json").exists() and len(wb.Run(out / "run").metrics)

    wait_for(has_begun, 300)
    slurm("scancel", "--signal=TERM", job)  # SLURM does the same at the time that --signal names.
    wait_for(lambda: slurm.job(job)["Restarts"] == "1")
    run = wb.Run(out / "run")
    assert run.state == "stopped" and 0 < max(run.checkpoints) == run.step < 300
    saved = run.metrics
    assert slurm.wait(job)["JobState"] == "COMPLETED", log.read_text()
    assert slurm.job(job)["Restarts"] == "1" and run.state == "finished"
    np.testing.assert_array_equal(run.metrics.seconds_per_step[: len(saved)], saved.seconds_per_step)  # Not repeated.
    assert len(list(tmp_path.glob(f"train_gpt-{job}-attempt[12]-node[01].ipynb"))) == 4

    model, corpus = wb.ModelConfig("gpt", **sizes), wb.Corpus.open(out / "corpus")
    assert_same_curves(run, fit_here(wb.Trainer(model, corpus, tmp_path / "unbroken", run.config, device="cpu")))


def test_two_nodes_build_the_neighbors_of_one(slurm, tmp_path):
    job = submit(slurm, tmp_path, "build_retro", "--nodes=2", out=tmp_path / "two")
    assert slurm.wait(job)["JobState"] == "COMPLETED", (tmp_path / f"slurm-{job}.out").read_text()
    assert len(list(tmp_path.glob("build_retro-*-attempt1-node[01].ipynb"))) == 2
    corpus = notebook.corpus("sample", tmp_path / "corpus", workers=1)
    alone = wb.build_retro(corpus, tmp_path / "one", 64, 512, 0.05, num_neighbors=20, workers=1)
    together = wb.RetroInspector(tmp_path / "two/retro")
    for split in ("train", "valid"):
        ours, expected = (np.load(next(each.path.glob(f"query-*/{split}/ids.npy"))) for each in (together, alone))
        assert (expected >= 0).any() and np.array_equal(ours, expected)


def test_a_failed_notebook_is_not_requeued(slurm, tmp_path):
    job = submit(slurm, tmp_path, "build_retro", no_such_parameter=1)
    ended = slurm.wait(job)
    assert (ended["JobState"], ended["Restarts"]) == ("FAILED", "0")
    assert "no_such_parameter" in (tmp_path / f"slurm-{job}.out").read_text()


def test_a_terminal_is_one_node_and_a_step_started_from_it_is_two(slurm, tmp_path):
    (tmp_path / "count.py").write_text("import workbench as wb; print('nodes', wb.Nodes.detect().count)")
    typed = f"test $SLURM_PROCID = 0 || exit 0; {sys.executable} count.py; srun --overlap -N2 {sys.executable} count.py"
    (tmp_path / "typed.sh").write_text(typed)
    said = slurm("script", "-qec", "srun -N2 --pty sh typed.sh", "/dev/null", cwd=tmp_path)
    assert [line.split()[-1] for line in said.splitlines() if "nodes " in line] == ["1", "2", "2"]
