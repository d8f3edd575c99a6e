import matplotlib.pyplot as plt
import pytest
from matplotlib.colors import to_rgb

import workbench as wb
from tests.train.support import fit_here, make_trainer, tiny


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    yield [fit_here(make_trainer(corpus, folder / name / "run", lr=lr)) for name, lr in (("a", 1e-3), ("b", 1e-2))]
    plt.close("all")


def labels(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_compare_draws_each_run_under_its_own_label(runs):
    ax = wb.compare(*runs)
    assert labels(ax) == ["lr=0.001", "lr=0.01"]
    assert [line.get_ydata().tolist() for line in ax.lines] == [run.metrics.val_loss.dropna().tolist() for run in runs]
    ax = wb.compare({r"_$\nonsense$": runs[0].path}, metric="grad_norm", x="tokens")
    assert labels(ax) == [r"_$\nonsense$"] and ax.lines[0].get_xdata()[-1] == 10 * 128
    with pytest.raises(wb.WorkbenchError, match="metric='los' is not known"):
        wb.compare(runs, metric="los")
    with pytest.raises(wb.WorkbenchError, match="no runs"):
        wb.compare([])


def test_labels_are_the_settings_that_differ_and_never_collide(corpus, tmp_path):
    def run(name, model="gpt", **settings):
        return fit_here(make_trainer(corpus, tmp_path / name, model, train_steps=2, **settings))

    base, twin, wide = run("a/run"), run("b/run"), run("wide", tiny(hidden=16), seed=1, log_every=2)
    assert labels(wb.compare(base)) == ["run"]
    assert labels(wb.compare(base, twin)) == ["a/run", "b/run"]
    assert labels(wb.compare(base, wide.path)) == ["hidden=32, seed=0", "hidden=16, seed=1"]
    assert labels(wb.compare(base, twin, wide))[1:] == ["hidden=32, seed=0, b/run", "hidden=16, seed=1"]
    assert labels(wb.compare(base, run("micro", micro_batch_size=4))) == ["micro_batch_size=2", "micro_batch_size=4"]
    assert labels(wb.compare(base, run("tuned", base))) == ["model=fresh weights", "model=step-00000002"]
    with pytest.raises(wb.WorkbenchError, match="no column 'run'"):
        wb.compare(base.metrics)


def test_the_figure_and_the_dashboard_show_the_metrics(runs):
    run = runs[0]
    assert run.plot()["loss"].lines[0].get_ydata().tolist() == run.metrics.loss.tolist()
    still = run.dashboard()._repr_html_()
    assert "<b>finished</b>" in still and f"<b>{run.metrics.loss.iloc[-1]:.3f}</b>" in still
    assert "data-idle" in still and "data:image/png;base64,iVBOR" in still


def test_a_folder_has_one_dashboard_until_that_is_closed(runs):
    first = runs[0].dashboard()
    assert wb.Run(runs[0].path).dashboard() is first is not runs[1].dashboard()
    first.close()
    second = runs[0].dashboard()
    assert second is not first and "<b>finished</b>" in second._html


def test_the_dashboard_says_when_its_run_is_gone(corpus, tmp_path):
    dashboard = fit_here(make_trainer(corpus, tmp_path / "<b>run", train_steps=1)).dashboard()
    (tmp_path / "<b>run").rename(tmp_path / "moved")
    assert not dashboard.refresh() and "&lt;b&gt;run/manifest.json does not exist" in dashboard._html


def test_the_layout_drawing_has_a_box_a_rank(corpus, tmp_path):
    with plt.style.context("dark_background"):  # The boxes are light under any style.
        ax = make_trainer(corpus, tmp_path).plot_layout(wb.Layout(2, 2, 2))
    assert all(max(to_rgb(text.get_color())) < 0.5 for text in ax.texts)
    texts = [text.get_text() for text in ax.texts]
    assert texts[::3] == [f"rank {rank}" for rank in range(8)] and texts[-1] == "layer 1, head"
