"""Input validation: the right result, or a refusal in a line that changes nothing."""

import csv
import io
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.testing import assert_close

from ocar_repro import KFAC, OnlineLearner, Replay, run
from ocar_repro._data.tables import load_table
from ocar_repro._data.tensors import load_samples
from ocar_repro._files import as_cell, replacing, save_json
from ocar_repro._online.labels import Labels

pytestmark = pytest.mark.usefixtures("one_thread")
QUICK = {"quiet": True, "no_probe": True, "eval": "tasks", "device": "cpu"}
X = np.random.default_rng(0).normal(size=(60, 4))
Y = (X[:, 0] > 0) * 1
TABLE = pd.DataFrame(X, columns=["p", "T", "t", "Mass, kg"])


def mlp(inputs=4, outputs=1, activation=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 8), activation(), nn.Linear(8, outputs))


def learnt(x=X, y=Y, model=None, **options):
    (learner := OnlineLearner(model or mlp(), passes=1, **options)).observe(x, y)
    return learner


def refused(call, *arguments, cause, **options):
    with pytest.raises((ValueError, OSError), match=cause) as refusal:
        call(*arguments, **options)
    assert "\n" not in str(refusal.value)


def test_whole_floats_could_be_either_so_it_asks():
    refused(learnt, X, Y * 1.0, cause='likelihood="categorical" or likelihood="gaussian"')
    assert set(learnt(X, Y * 1.0, likelihood="categorical").predict(X)) == {0, 1}
    assert learnt(X, Y * 1.0, mlp(outputs=2)).classes == [1, 0]


@pytest.mark.parametrize("size", [1, 7, 40])
@pytest.mark.parametrize("values", [250_000 + 500 * np.arange(40), 3 * np.arange(40) - 50])
def test_whole_numbers_that_are_no_numbering_are_questioned_from_the_21st(values, size):
    learner, x = OnlineLearner(mlp(), "er", passes=1), np.zeros((40, 4))
    with pytest.raises(ValueError, match="likelihood="):
        for start in range(0, 40, size):
            learner.observe(x[start : start + size], values[start : start + size])
    assert len(learner.classes) == 20 // size * size
    learner.observe(x, values.astype(str))
    assert len(learner.classes) == len(learnt(x, values, likelihood="categorical").classes) == 40


@pytest.mark.parametrize("size", [10, 500])
@pytest.mark.parametrize(("classes", "first"), [(77, 0), (100, 1), (20_000, 0)])
def test_labels_numbered_from_0_or_1_are_classes_whatever_their_histogram(classes, first, size):
    random = np.random.default_rng(0)
    long_tailed = random.permutation(classes)[np.minimum(random.zipf(1.3, 1500), classes) - 1]
    bell = random.binomial(classes - 1, 0.5, 1500)
    for stream in (random.integers(classes, size=1500), long_tailed, bell, np.sort(bell)[::-1]):
        labels = Labels({}, are_classes=False)
        for batch in np.split(stream + first, 1500 // size):
            labels.accept(labels.read(batch.tolist(), 1, None))
        assert len(labels.by_index) == len(set(stream))


def test_one_class_in_two_spellings_is_refused_but_one_number_is_one_class():
    refused(learnt, X[:3], ["cat", "dog", "Cat "], cause="'cat', 'Cat ' look like one class")
    assert learnt(X[:2], ["cat", "Cat"], likelihood="categorical").classes == ["cat", "Cat"]
    assert learnt(X[:4], ["1", "1.0", 1, "2"]).classes == ["1", "2"]
    assert learnt(X[:4], ["True", "FALSE", True, False]).classes == ["True", "FALSE"]


def frames():
    polars = pytest.importorskip("polars")
    return {
        "pandas": (lambda t: t, lambda y: pd.Series(y, dtype="Int64")),
        "arrow": (pa.table, pa.array),
        "polars": (polars.from_pandas, polars.Series),
        "lazy": (lambda t: polars.from_pandas(t).lazy(), lambda y: polars.DataFrame({"y": y})),
    }


@settings(max_examples=15)
@given(
    st.permutations(list(TABLE)),
    st.sampled_from(["pandas", "arrow", "polars", "lazy"]),
    st.booleans(),
)
def test_any_frame_with_its_columns_in_any_order_gives_the_same_learner(order, kind, array_first):
    frame, column = frames()[kind]
    learner = learnt(X[:20] if array_first else frame(TABLE[:20]), column(Y[:20]))
    learner.observe(frame(TABLE[20:40]), column(Y[20:40]))
    learner.observe(frame(TABLE[order][40:]), column(Y[40:]))
    chances = learner.predict_proba(frame(TABLE[order].assign(note="anything")))
    assert (chances == learnt().predict_proba(X)).all()


@pytest.mark.parametrize("kind", ["pandas", "arrow", "polars"])
def test_a_run_reads_any_frame_by_name_and_its_learner_does_too(kind, tmp_path):
    frame, column = frames()[kind]
    numbered = TABLE.assign(**{"Unnamed: 0": np.arange(60)[::-1], "row": np.arange(60)})
    data = frame(numbered), column(Y)
    tested = frame(TABLE[list(TABLE)[::-1]]), column(Y)
    with pytest.warns(UserWarning, match="'row' of x only counts the rows"):
        result = run(data=data, test_data=tested, method="er", out=tmp_path, **QUICK)
    assert result["data"] == load_samples((X, Y), (X, Y)).describe()
    assert result["columns_left_out"] == ["Unnamed: 0", "row"]
    learner = OnlineLearner.load(tmp_path)
    assert (learner.predict_proba(tested[0]) == learner.predict_proba(X)).all()


@pytest.mark.parametrize(
    "form",
    [
        lambda table: [row for _, row in table.iterrows()],
        lambda table: table.to_dict("records"),
        lambda table: list(table.itertuples(index=False)),
        lambda table: table.to_records(index=False),
        lambda table: table.astype(pd.SparseDtype(float)),
        lambda table: pd.concat({"sensor": table}, axis=1),
        lambda table: table.reset_index(),
    ],
)
def test_rows_with_names_and_unusual_frames_are_read_by_name(form):
    table = TABLE.set_axis(list("abcd"), axis=1)
    reversed_columns = form(table[list("dcba")])
    assert (learnt(form(table)).predict_proba(reversed_columns) == learnt().predict_proba(X)).all()
    samples = [
        list(zip(rows, Y, strict=True)) if isinstance(rows, list) else (rows, Y)
        for rows in (form(table), reversed_columns)
    ]
    assert load_samples(*samples).describe() == load_samples((X, Y), (X, Y)).describe()


def test_targets_are_matched_by_name_too():
    y = pd.DataFrame({"price": 100 + X[:, 0], "weight": X[:, 1]})
    learner = learnt(X[:30], y[:30], mlp(outputs=2))
    learner.observe(X[30:], y[["weight", "price"]][30:])
    assert (learner.predict(X) == learnt(X, y, mlp(outputs=2)).predict(X)).all()


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (TABLE.assign(p=pd.Timestamp("2020-01-01")), "the column 'p' of x holds datetime"),
        (TABLE.assign(t="word"), "the column 't' of x holds string"),
        (TABLE.assign(t=pd.array([None] * 60, "Float64")), "the column 't' of x holds nan"),
        (TABLE.drop(columns="p"), "x has no column 'p'"),
        (TABLE.assign(extra=0.5), "a column 'extra' that earlier batches lacked"),
        (TABLE.set_axis(list("aabc"), axis=1), "two columns have one name"),
        (np.ma.array(X, mask=X > 2), "holds nan"),
    ],
)
def test_a_bad_table_is_refused_by_its_column(x, cause):
    learner = learnt(TABLE)
    before = learner.predict_proba(X)
    refused(learner.observe, x, Y, cause=cause)
    assert (learner.predict_proba(X) == before).all()


def test_a_masked_value_is_missing_in_a_run_and_in_a_learner():
    refused(load_samples, (np.ma.array(X, mask=X > 2), Y), cause="holds nan")
    refused(learnt, X, np.ma.array(Y, mask=X[:, 1] > 1), cause="nan")


@settings(max_examples=60)
@given(
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    groups=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    above=st.sampled_from([[], [["Sensors, March"]], [["", "", ""], ["All labels", "", ""]]]),
    place=st.integers(0, 2),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_any_ordinary_spelling_of_a_csv_file_gives_the_same_data(
    tmp_path_factory, separator, mark, groups, quoting, ending, above, place, encoding
):
    values, labels = np.round(X[:20, :2] * [1, 3000], 2), ["né", "a;b, c"] * 10

    def spelt(value):
        text = f"{value:{',' * groups}.2f}"
        return text.translate(str.maketrans(".,", ",.")) if mark == "," else text

    rows = [["Mass, kg", "Cost; net"], *([spelt(v) for v in row] for row in values)]
    for row, label in zip(rows, ["Label", *labels], strict=True):
        row.insert(place, label)
    csv.writer(
        text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator=ending
    ).writerows(above + rows)
    (path := tmp_path_factory.mktemp("csv") / "t.csv").write_bytes(text.getvalue().encode(encoding))
    table = load_table(path)
    assert table.describe() == load_samples((values, labels)).describe()
    assert (table.columns, table.classes) == (["Mass, kg", "Cost; net"], labels[:2])


def test_only_a_column_that_counts_the_rows_is_left_out(tmp_path):
    table = TABLE.rename(columns={"p": "index"}).assign(label=Y, id=[f"P{n}" for n in range(60)])
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "t.csv")
    data = load_table(tmp_path / "t.csv")
    assert data.columns == ["index", "T", "t", "Mass, kg"] and data.left_out == ["Unnamed: 0", "id"]


def test_a_number_stays_a_number_and_a_formula_stays_text():
    cells = ["-1.5", "+2e3", "-1+1", "=A1", "@1"]
    assert list(map(as_cell, cells)) == ["-1.5", "+2e3", "'-1+1", "'=A1", "'@1"]


def test_a_network_that_computes_something_else_is_refused_everywhere(tmp_path):
    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x.clamp(max=self.most))

    def net(most):
        vars(model := Net(*mlp(outputs=2)))["most"] = most
        return model

    learnt(model=net(1e9)).save(path := tmp_path / "learner.pt")
    OnlineLearner.load(path, net(1e9))
    for other in (net(10), mlp(activation=nn.GELU)):
        refused(OnlineLearner.load, path, other, cause="check_network=False")
        assert OnlineLearner.load(path, other, check_network=False).classes == [1, 0]
    options = {"data": (X * 20, np.arange(60) % 2), "method": "er", **QUICK}
    run(**options, network=net(1e9), out=tmp_path / "run")
    refused(run, **options, network=net(10), out=tmp_path / "run", cause="something else")
    features = []
    for index, most in enumerate((1e9, 10)):
        run(**options, network=net(most), set={"freeze": True}, out=tmp_path / str(index))
        features.append(
            torch.load(tmp_path / f"{index}/checkpoint.pt")["learner"]["memory"]["images"]
        )
    assert not torch.equal(*features)


def test_a_run_whose_state_was_not_all_saved_is_not_resumed(tmp_path):
    class Decaying(Replay):
        def observe(self, images, labels):
            self.lr *= 0.9
            return super().observe(images, labels)

    options = {
        "benchmark": "digits",
        "method": lambda s: Decaying(s, 0.3),
        "out": tmp_path,
        **QUICK,
    }
    with pytest.warns(UserWarning, match="no checkpoint holds lr"):
        first = run(**options, stop_after_task=1)
    assert run(**options, stop_after_task=1) == first
    refused(run, **options, cause="no checkpoint holds lr")


def test_a_file_keeps_its_mode_and_its_link_and_dead_drafts_go(tmp_path):
    (learner := learnt()).save(target := tmp_path / "store/learner.pt")
    target.chmod(0o600)
    (link := tmp_path / "latest.pt").symlink_to(target)
    (target.parent / ".learner.pt.dead.draft").write_bytes(b"half")
    learner.observe(X[:3], [5] * 3)
    learner.save(link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert os.listdir(target.parent) == ["learner.pt"]
    assert OnlineLearner.load(target, mlp()).classes == [1, 0, 5]


def test_a_living_writer_s_draft_is_left_alone(tmp_path):
    with replacing(path := tmp_path / "a.json") as file:
        file.write(b"[1]"), file.flush()
        save_json([2], path)
    assert path.read_text() == "[1]"


def test_no_output_replaces_a_file_of_another_kind(tmp_path):
    learner = learnt()
    run(data=(X, Y), method="er", out=tmp_path, **QUICK)
    learner.save(tmp_path / "learner"), learner.export(tmp_path / "export")
    torch.save(mlp().state_dict(), tmp_path / "weights")
    (tmp_path / "notes").write_text("mine")
    writers = {"learner": learner.save, "export": learner.export}
    writers["timings"] = lambda path: save_json({"timings": []}, path)
    for name in ("learner", "export", "weights", "notes", "checkpoint.pt", "result.json"):
        before = (tmp_path / name).read_bytes()
        for kind in writers.keys() - {name}:
            refused(writers[kind], tmp_path / name, cause="would be lost")
        assert (tmp_path / name).read_bytes() == before
    learner.save(tmp_path / "learner"), learner.export(tmp_path / "export")


def test_autocast_changes_nothing():
    with torch.autocast("cpu"):
        chances = learnt().predict_proba(X)
    assert (chances == learnt().predict_proba(X)).all()


@pytest.mark.parametrize("method", ["er", "ocar-max"])
@pytest.mark.parametrize("outputs", [1, 2, 5])
@pytest.mark.parametrize("ending", [nn.Sigmoid(), nn.Softmax(1), nn.Tanh(), nn.ReLU(inplace=True)])
def test_an_activation_after_the_head_is_refused(ending, outputs, method):
    refused(learnt, model=mlp(outputs=outputs).append(ending), method=method, cause="remove any")


def test_auxiliary_logits_are_passed_over():
    class Auxiliary(nn.Sequential):
        def forward(self, x):
            return (super().forward(x), x) if self.training else super().forward(x)

    assert (learnt(model=Auxiliary(*mlp())).predict_proba(X) == learnt().predict_proba(X)).all()


@pytest.mark.parametrize("method", ["ocar-max", "ocar-plus", "er"])
def test_a_bfloat16_network_gives_float_probabilities(method):
    assert np.allclose(
        learnt(model=mlp().bfloat16(), method=method).predict_proba(X).sum(1), 1, 0.02
    )


def test_an_export_that_would_take_one_batch_size_is_refused():
    class Flat(nn.Module):
        def forward(self, x):
            return x.reshape(len(x), -1)

    refused(learnt(model=nn.Sequential(Flat(), *mlp())).export, cause="size of its batch")


@pytest.mark.parametrize("channels", [1, 3])
def test_pictures_arrive_as_timm_would_make_them(channels, tmp_path):
    timm = pytest.importorskip("timm")
    stated = {"input_size": (channels, 24, 8), "mean": (0.4,) * channels, "std": (0.2,) * channels}
    model, seen = nn.Sequential(nn.Conv2d(channels, 2, (24, 8)), nn.Flatten(), nn.Linear(2, 2)), []
    model.pretrained_cfg = stated | {"interpolation": "bilinear"}
    model[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    picture = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(72, 24, 3), dtype=np.uint8)
    )
    picture = picture.convert("L" if channels == 1 else "RGB")
    theirs = timm.data.create_transform(**model.pretrained_cfg, crop_pct=1.0)(picture)
    learnt([picture] * 2, [0, 1], model, method="er").predict([picture])
    assert_close(seen[-1][0], theirs, atol=0.03, rtol=0)


@pytest.mark.parametrize("name", ["dla46_c", "repvit_m0_9", "mobilenetv3_small_050"])
def test_timm_heads_of_other_kinds_train_and_load(name, monkeypatch, tmp_path):
    timm = pytest.importorskip("timm")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda n, pretrained, **o: create(n, False, **o))
    x = torch.randint(256, (6, 3, 32, 32), dtype=torch.uint8)
    learner = learnt(x, [0, 1, 2] * 2, f"timm:{name}", freeze=True, input_size=32, device="cpu")
    assert learner._trainer.layers_without_curvature() == []
    learner.save(tmp_path / "learner.pt")
    twin = OnlineLearner.load(tmp_path / "learner.pt", device="cpu")
    assert_close(twin.predict_proba(x), learner.predict_proba(x))


def test_a_timm_model_that_starts_with_a_strided_pointwise_convolution_trains(monkeypatch):
    def create(name, pretrained, num_classes):
        layers = nn.Conv2d(3, 64, 1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(64, num_classes))

    monkeypatch.setattr(pytest.importorskip("timm"), "create_model", create)
    monkeypatch.setattr("ocar_repro._build.named_network._with_linear_head", lambda n, *_: n)
    x = torch.randint(256, (4, 3, 64, 64), dtype=torch.uint8)
    learner = learnt(x, [0, 1] * 2, "timm:fastvit", method="er", device="cpu")
    assert next(learner._trainer.model.parameters()).stride() == (3, 1, 1, 1)


def test_the_record_names_the_layers_without_curvature():
    model = nn.Sequential(nn.EmbeddingBag(5, 3), nn.Linear(3, 2))
    options = {"data": (np.arange(120).reshape(60, 2) % 5, Y), "network": model, **QUICK}
    assert run(**options, method="ocar")["layers_without_curvature"] == ["0.weight"]
    assert run(**options, method="er")["layers_without_curvature"] is None


def test_kfac_skips_a_batch_without_gradients_and_refuses_one_twice():
    kfac, x = KFAC(model := mlp(outputs=2)), torch.tensor(X).float()
    kfac.precondition()
    for set_to_none in (False, True, False):
        kfac.update(logits := model(x))
        F.cross_entropy(logits, torch.tensor(Y)).backward()
        kfac.precondition()
        with pytest.raises(RuntimeError, match="already preconditioned"):
            kfac.precondition()
        model.zero_grad(set_to_none)


def test_a_kfac_made_after_compiling_names_the_order_that_works():
    compiled, x = (
        torch.compile(model := mlp(outputs=2), backend="aot_eager"),
        torch.tensor(X).float(),
    )
    compiled(x)
    with pytest.raises(ValueError, match=r"torch\.compile.*make the KFAC, then compile"):
        KFAC(model).update(compiled(x))
