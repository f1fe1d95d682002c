"""The public plots."""

import gzip

import matplotlib.pyplot as plt
import numpy as np
import pytest

from ocar_repro import load_runs, plots, run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs of three tasks, of which the first has a compressed curve."""
    folder = tmp_path_factory.mktemp("runs")
    options = {"benchmark": "digits", "eval": "every", "stop_after_task": 3, "no_probe": True}
    for method in ("er-ace", "ocar-ace"):
        run(**options, method=method, out=folder / method, threads=1, quiet=True)
    curve = folder / "er-ace/curve.csv"
    curve.with_suffix(".csv.gz").write_bytes(gzip.compress(curve.read_bytes()))
    curve.unlink()
    yield load_runs(folder)
    plt.close("all")


def test_the_mean_height_of_the_anytime_accuracy_is_the_recorded_aaa(runs):
    lines = plots.plot_accuracy(runs).lines[:2]
    np.testing.assert_allclose([line.get_ydata().mean() for line in lines], runs["aaa"])
    assert [line.get_color() for line in lines] == list(map(plots.method_color, runs["method"]))


def test_the_accuracy_matrix_is_the_recorded_triangle(runs):
    ax = plots.plot_accuracy_matrix(runs.iloc[1])
    drawn = ax.collections[0].get_array().reshape(3, 3)
    assert [row.compressed().tolist() for row in drawn] == runs.iloc[1]["test_accuracy"]


def test_every_public_function_is_listed():
    defined = {
        name
        for name, value in vars(plots).items()
        if getattr(value, "__module__", None) == plots.__name__ and not name.startswith("_")
    }
    assert set(plots.__all__) == defined


def test_seeds_share_an_entry_of_the_legend_and_other_settings_do_not(runs):
    three = runs.iloc[[0, 0, 0, 1]].assign(**{"config.seed": [0, 1, 0, 0]})
    ax = plots.plot_stability_gap(three.assign(**{"config.memory_size": [100, 100, 0, 7]}))
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == ["ER-ACE (memory_size=100)", "ER-ACE (memory_size=0)", "OCAR-ACE"]
    assert [line.get_linestyle() for line in ax.lines[:4]] == ["-", "-", "--", "-"]
    assert {line.get_color() for line in ax.lines[:3]} == {plots.method_color("er-ace")}
