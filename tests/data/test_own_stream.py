"""Given orders, blurry boundaries, iterators and CSV files."""

import csv
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from ocar_repro import Replay, run
from ocar_repro._benchmarks.arrangement import Arrangement, assign_tasks
from ocar_repro._benchmarks.datasets import Dataset, load_digits
from ocar_repro._build.config import configure
from ocar_repro._data.folder import load_folder
from ocar_repro._data.tables import load_table
from ocar_repro._data.tensors import load_samples
from ocar_repro._run.stream import settle
from ocar_repro.cli import main

pytestmark = pytest.mark.usefixtures("one_thread")
QUICK = {"quiet": True, "no_probe": True, "eval": "tasks"}
# The first feature is the sample's place in the stream.
Y = torch.cat([torch.arange(40) % 2 + 4, torch.arange(60) % 3, torch.arange(20) * 0 + 9])
X = torch.stack([torch.arange(120) / 120, Y / 9], 1)


def stream_of(dataset, seed=0, **settings):
    return settle(configure("tensors", "er", seed, settings=settings), dataset, None)[1]


def places_seen(data, **settings):
    seen = []

    class Watching(Replay):
        def observe(self, images, labels):
            seen.extend((120 * images[:, 0]).round().tolist())
            return torch.zeros(())

        def predict(self, images):
            return torch.zeros(len(images), dtype=torch.long)

    return seen, run(method=lambda setup: Watching(setup, 0.1), data=data, set=settings, **QUICK)


def table_of(tmp_path, text):
    (path := tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize("kind", ["setting", "loader", "ones", "samples", "batches", "csv"])
def test_a_given_order_reaches_the_learner(kind, tmp_path):
    rows = "".join(f"{a},{b},{y}\n" for (a, b), y in zip(X.tolist(), Y.tolist(), strict=True))
    data = {
        "setting": (X, Y),
        "loader": DataLoader(TensorDataset(X, Y), batch_size=7),
        "ones": DataLoader(TensorDataset(X, Y)),
        "samples": zip(X.numpy(), Y.tolist(), strict=True),
        "batches": (pair for pair in zip(X.split(16), Y.split(16), strict=True)),
        "csv": table_of(tmp_path, "place,hint,label\n" + rows),
    }[kind]
    seen, result = places_seen(data, **({"order": "given"} if kind == "setting" else {}))
    assert seen == sorted(set(seen)) and len(seen) == 96 - 5
    assert list(map(set, result["task_classes"])) == [{"4", "5"}, {"0", "1", "2"}, {"9"}]
    assert result["config"]["order"] == "given"


def test_tensors_are_shuffled_unless_told_and_a_stream_can_be():
    for data, settings in [((X, Y), {}), (zip(X, Y, strict=True), {"order": "shuffled"})]:
        seen, _ = places_seen(data, **settings)
        assert seen != sorted(seen)


def test_a_list_of_loaders_is_a_list_of_tasks():
    loaders = [
        DataLoader(TensorDataset(X[part], Y[part]), 8) for part in torch.arange(120).chunk(2)
    ]
    seen, result = places_seen(loaders)
    assert result["tasks"] == 2 and seen == sorted(seen)


@pytest.mark.parametrize(
    "order",
    [
        "7,2",
        [7, 2],
        ["7", "2"],
        torch.tensor([7, 2]),
        "[7, 2]",
        list(np.array([7, 2])),
        tuple(torch.tensor([7, 2])),
        list(np.array(["7", "2"])),
        range(7, 0, -5),
    ],
)
def test_named_classes_come_first_on_every_seed(order):
    for seed in (0, 1):
        first, *rest = stream_of(load_digits(), seed, class_order=order)
        assert first.classes == [7, 2] and sum(len(task.classes) for task in rest) == 8


def test_named_classes_can_be_counted(png_tree):
    for order in ("dolphin, apple,castle", "3,0,2"):
        stream = stream_of(load_folder(png_tree), class_order=order)
        assert [task.classes for task in stream] == [[3, 0], [2, 1]]
    for order, cause in [("apple,pear", "'pear', which is not a class"), ("0,apple", "twice")]:
        with pytest.raises(ValueError, match=cause):
            stream_of(load_folder(png_tree), class_order=order)


@given(
    st.integers(0, 999), st.integers(1, 5), st.sampled_from(["given", "shuffled"]), st.booleans()
)
def test_any_arrangement_uses_each_sample_once_and_tests_what_it_trained(
    seed, tasks, order, blurry
):
    labels = torch.randint(8, (400,), generator=torch.Generator().manual_seed(seed))
    data = Dataset(torch.zeros(400, 1), labels, torch.zeros(99, 1), labels[:99], list("abcdefgh"))
    stream = stream_of(data, seed, tasks=tasks, order=order, blurry=blurry)
    used = torch.cat([rows for task in stream for rows in (*task.batches, task.validation)])
    assert sorted(used.tolist()) == list(range(400))
    assert sorted(torch.cat([task.test for task in stream]).tolist()) == list(range(99))
    assert all(set(data.test_labels[task.test].tolist()) <= set(task.classes) for task in stream)


def test_blurry_boundaries_move_the_stated_share_of_the_stated_classes():
    labels = torch.arange(10_000) % 20
    names = [f"c{number}" for number in range(20)]
    data = Dataset(torch.zeros(10_000, 1), labels, torch.zeros(10_000, 1), labels, names)
    stream = stream_of(data, tasks=5, blurry="loose", disjoint_classes=0.25, blurred_samples=0.2)
    rows = [torch.cat([*task.batches, task.validation]) for task in stream]
    counts = torch.stack([labels[each].bincount(minlength=20) for each in rows])
    assert (counts.amax(0) == 500).sum() == 5
    # A fifth of the moved samples land in their own task.
    assert (500 - counts.amax(0)).sum() / (15 * 500) == pytest.approx(0.2 * 4 / 5, abs=0.01)
    assert len({int((counts.argmax(0) == task).sum()) for task in range(5)}) > 1
    with pytest.raises(ValueError, match="needs blurry=true"):
        stream_of(data, blurred_samples=0.2)


@pytest.mark.parametrize("seed", range(4))
def test_si_blurry_cuts_the_two_kinds_apart_and_trades_a_random_number_for_each_task(seed):
    labels = torch.arange(20_000) % 100
    data = Dataset(labels[:, None], labels, labels[:, None], labels, list(map(str, range(100))))

    def counts(share):
        how = Arrangement(blurry=True, blurred_samples=share)
        train, _, classes = assign_tasks(data, 5, how, torch.Generator().manual_seed(seed))
        return (5 * labels + train).bincount(minlength=500).view(100, 5)[classes]

    sharp, blurred = counts(0), counts(0.1)
    homes = sharp.argmax(1)
    assert (homes.diff() < 0).nonzero().flatten().tolist() == [49]  # each kind starts over
    assert torch.equal(sharp[:50], blurred[:50]) and (sharp.amax(1) == 200).all()
    strays = (blurred * (sharp == 0)).sum(0)
    assert 0 < strays.sum() <= 1000 and strays.max() > 1.3 * strays.min()


def test_a_blurry_run_reports_the_pooled_accuracy_of_the_classes_seen(monkeypatch):
    class Zero(Replay):
        def predict(self, images):
            return torch.zeros(len(images), dtype=torch.long)

    monkeypatch.setattr("ocar_repro._benchmarks.experiment._POOLED_EVERY", 20)
    y = torch.cat([torch.zeros(100), torch.ones(200), torch.full((100,), 2)]).long()
    settings = {"blurry": True, "blurred_samples": 0, "tasks": 3, "class_order": [0, 1, 2]}
    result = run(data=(y[:, None] / 2, y), method=lambda s: Zero(s, 0.1), set=settings, **QUICK)
    # 76, 152 and 76 samples: scored 3 times with one class, 8 times with two, and 4 with three.
    assert result["a_last"] == 25 and result["acc"] == pytest.approx(100 / 3)
    assert result["a_auc"] == pytest.approx((3 * 100 + 8 * 100 / 3 + 4 * 25) / 15, abs=1e-3)


def test_domains_blur_too_and_keep_their_test_sets():
    data = load_samples([(X, Y), (X + 2, Y)])
    sharp, blurry = stream_of(data), stream_of(data, blurry=True, blurred_samples=0.5)
    assert 0.1 < data.domains[0][torch.cat(blurry[0].batches)].float().mean() < 0.4
    assert torch.equal(sharp[1].test, blurry[1].test)


CLEAN = "label,size,weight\n" + "café,1.5,2\nNA,-2.25,1e3\n" * 5


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("-", "−").replace("NA", "NA\xa0"),
        CLEAN.replace(",", " , ").replace("label", "Label"),
        CLEAN.replace("\n", ",,\n") + ",,,,\n\n",
        '"","",""\nSensor export, March\nAll in mm,,\n' + CLEAN,
        CLEAN.replace(",", "|"),
        CLEAN.replace("-2.25", "($2.25)").replace("1.5", "$1.50"),
        CLEAN.replace("-2.25", "2.25-%").replace("1.5", "1.5 %"),
        CLEAN.replace("1e3", '"1,000"'),
        CLEAN.replace(",", ";").replace(".", ",").replace("1e3", "1.000"),
        CLEAN.replace(",", "\t").replace("1e3", "1 000.0"),
        "".join(f"{line},{n or 'Unnamed: 0'}\n" for n, line in enumerate(CLEAN.splitlines())),
        "\n" + CLEAN.replace("\n", "\n\n").rstrip(),
        CLEAN.replace("é", "e\u0301"),
        "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_a_table_as_people_save_it_is_the_clean_one(text, tmp_path):
    clean, saved = (load_table(table_of(tmp_path, each)) for each in (CLEAN, text))
    assert saved.describe() == clean.describe() and saved.classes == ["café", "NA"]
    assert saved.columns == ["size", "weight"] and [-2.25, 1000] in saved.train_inputs.tolist()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("cp1252"), "save it as CSV UTF-8"),
        ("", "cannot read|has 0 rows"),
        ("label,size\n", "has 0 rows"),
        (CLEAN.replace("label", "kind"), "set label_column to one of kind, size, weight"),
        (CLEAN.replace("size", "LABEL"), "two columns called 'label'"),
        (CLEAN + "NA,big,1\n", "row 12: the column 'size' holds big"),
        (CLEAN + "NA,1\n", "row 12: the column 'weight' is empty"),
        (CLEAN + "NA,inf,1\n", "row 12: the column 'size' holds inf"),
        (CLEAN + ",1,1\n", "row 12: the column 'label' is empty"),
        (CLEAN + "NA,1,5,1\n", "row 12 has more cells"),
        (CLEAN.replace("1.5,2", "1,5,2,0"), "row 2 has more cells"),
        ("label,x\n" + "".join(f"{n / 7},1\n" for n in range(40)), "continuous targets"),
        ("label;x\na;2.622\nb;900\n", "2.622 in the column 'x' could have decimals or thousands"),
        ("label\tx\na\t1,251\nb\t980\n", "1,251 in the column 'x' could have decimals or"),
        ("label,x\ncat,1\nCat,2\nCAT,3\ndog,4\n", "'cat', 'Cat', 'CAT' look like one class"),
        ("label,id\na,1\nb,1\na,2\n", "'id' of .* is named like a row's number, but repeats"),
        ("label,x\n" + "".join(f"{n * n},1\n" for n in range(2, 40)), "continuous targets"),
        ("label,x,split\na,1,train\nb,1,val\n", "row 3: split is 'val'"),
        ("label,x,split\na,1,train\nb,1,test\n", "class b has test rows but no training rows"),
        ("label,path\na,one.png\nb,two.png\n", "row 2: there is no file"),
    ],
)
def test_a_bad_table_is_named_in_a_line(text, cause, tmp_path):
    with pytest.raises((ValueError, OSError), match=cause) as refusal:
        load_table(table_of(tmp_path, text))
    assert "\n" not in str(refusal.value)


def test_a_class_of_one_row_that_would_be_a_task_alone_is_named(tmp_path):
    table = table_of(tmp_path, "label,x\nbirch.,1\n" + "birch,1\noak,2\npine,3\nelm,5\n" * 9)
    with pytest.raises(ValueError, match=r"the class 'birch\.' has one sample"):
        stream_of(load_table(table))
    assert len(stream_of(load_table(table), tasks=1)) == 1


def test_a_table_of_paths_gives_the_images_of_the_folder(png_tree, tmp_path):
    files = [path for split in ("train", "test") for path in sorted(png_tree.glob(f"{split}/*/*"))]
    rows = [
        f"pictures\\{p.parts[-3]}\\{p.parts[-2]}\\{p.name},{p.parts[-2]},{p.parts[-3]}"
        for p in files
    ]
    table = load_table(
        table_of(tmp_path, "\n".join(["File,Class,Split", *rows])), label_column="Class"
    )
    assert table.describe() == load_folder(png_tree).describe()


def test_a_table_of_features_is_learnt_by_its_tasks_and_predicted(tmp_path, capsys):
    rows = [f"{'ab'[n % 2]},{n % 2 * 2 - 1},{n / 99},day {1 + n // 50}" for n in range(100)]
    table = table_of(tmp_path, "\n".join(["label,sign,time,task", *rows]))
    command = ["run", "--benchmark", "csv", "--data", str(table), "--method", "ocar-auto"]
    assert main([*command, "--out", str(tmp_path / "run")]) == 0
    assert "(2 trained)" in capsys.readouterr().out
    queries = table_of(tmp_path, "time,sign\n0.5,1\n0.5,-1\n")
    assert main(["predict", str(tmp_path / "run"), str(queries)]) == 0
    assert [row["label"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == [
        "b",
        "a",
    ]
