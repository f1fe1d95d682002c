import io
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet

from ocar_repro._benchmarks.streams import make_stream
from ocar_repro._data import cifar100, images, storage
from ocar_repro._data.cifar100 import load_cifar100

pytestmark = pytest.mark.filterwarnings("ignore:.*not CIFAR-100's")


def pickled_files(dataset):
    files = {"meta": {"fine_label_names": dataset.classes}}
    for split in ("train", "test"):
        images, labels = (getattr(dataset, f"{split}_{part}") for part in ("inputs", "labels"))
        files[split] = {
            "data": images.permute(0, 3, 1, 2).flatten(1).numpy(),
            "fine_labels": labels.tolist(),
            "filenames": [f"{index:03}.png" for index in range(len(labels))],
        }
    return {name: pickle.dumps(contents, protocol=2) for name, contents in files.items()}


def test_both_layouts_give_the_same_data(png_tree, tmp_path):
    for name, data in pickled_files(load_cifar100(png_tree)).items():
        (tmp_path / name).write_bytes(data)
    assert load_cifar100(tmp_path).describe() == load_cifar100(png_tree).describe()


def write_parquet(dataset, folder, numbers, shuffled, named):
    """As the `datasets` library writes them: PNG bytes and a path, and no order of ours."""
    folder.mkdir(parents=True)
    for split in ("train", "test"):
        pixels, labels = (getattr(dataset, f"{split}_{x}").numpy() for x in ("inputs", "labels"))
        rows = np.random.default_rng(0).permutation(len(labels)) if shuffled else range(len(labels))
        cells = []
        for row in rows:
            Image.fromarray(pixels[row]).save(file := io.BytesIO(), "png", compress_level=0)
            cells.append({"bytes": file.getvalue(), "path": f"{row:05}.png" if named else None})
        fine = np.array(numbers)[labels[rows]]
        table = pa.table({"img": cells, "fine_label": fine, "coarse_label": fine // 5})
        parquet.write_table(table, folder / f"{split}-00000-of-00001.parquet")


@pytest.mark.parametrize("names", [False, True])
def test_parquet_gives_the_same_data(names, png_tree, tmp_path):
    expected, folder = load_cifar100(png_tree), tmp_path / "hub/cifar100/cifar100"
    write_parquet(expected, folder, [0, 5, 17, 30], shuffled=names, named=names)
    for start in (folder, folder.parent, folder.parent.parent):
        found = load_cifar100(start)
        assert (found.describe(), found.classes) == (expected.describe(), expected.classes)
    (path,) = folder.glob("test*")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"cannot read .*test-00000"):
        load_cifar100(folder)


@pytest.mark.real_data
@pytest.mark.filterwarnings("error:the images in")
def test_the_whole_set_from_shuffled_parquet_is_in_the_order_of_our_records(tmp_path):
    whole = load_cifar100()
    shipped = np.load(cifar100.resources.files("ocar_repro") / "_data/cifar100_order.npz")
    np.testing.assert_equal(dict(shipped), cifar100._order_file(whole))
    write_parquet(whole, tmp_path / "hub", range(100), shuffled=True, named=False)
    found = load_cifar100(tmp_path / "hub")
    assert found.describe()["sha256"] == cifar100._DIGEST and found.classes == whole.classes


def test_the_shipped_order_is_a_permutation_of_each_class():
    shipped = np.load(cifar100.resources.files("ocar_repro") / "_data/cifar100_order.npz")
    for split, count in [("train", 500), ("test", 100)]:
        assert (np.sort(shipped[split].reshape(100, count)) == np.arange(count)).all()
    assert list(shipped["classes"]) == sorted(shipped["classes"]) and "crab" in shipped["classes"]


@pytest.mark.parametrize("name", ["train", "test", "meta"])
def test_a_pickle_that_was_cut_short_is_named(name, png_tree, tmp_path):
    for key, data in pickled_files(load_cifar100(png_tree)).items():
        (tmp_path / key).write_bytes(data[:-9] if key == name else data)
    with pytest.raises(ValueError, match=rf"cannot read \S*{name}: "):
        load_cifar100(tmp_path)


def test_a_cache_that_is_cut_short_while_in_use_is_named(png_tree, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_LARGEST_IN_MEMORY", 0)
    dataset = load_cifar100(png_tree)
    for path in (tmp_path / "cache").rglob("*.v3"):
        path.write_bytes(b"")
    with pytest.raises(OSError, match=r"\.v3 was cut short"):
        dataset.describe()


def test_data_is_found_through_the_environment_and_one_level_down(png_tree, monkeypatch):
    expected = load_cifar100(png_tree).describe()
    monkeypatch.setenv("OCAR_DATA", str(png_tree.rename(png_tree.with_name("cifar100")).parent))
    assert load_cifar100().describe() == expected


def test_a_subset_is_announced_and_litter_ignored(png_tree):
    for litter in (
        ".DS_Store",
        "README",
        "apple/._0.png",
        "apple/Thumbs.db",
        "__MACOSX/x.png",
        ".ipynb_checkpoints/x.png",
    ):
        (png_tree / "train" / litter).parent.mkdir(exist_ok=True)
        (png_tree / "train" / litter).write_text("not an image")
    with pytest.warns(UserWarning, match=r"24 \+ 8 images"):
        assert load_cifar100(png_tree).classes == ["apple", "bed", "castle", "dolphin"]


def test_the_cache_is_used_mended_and_renewed(png_tree, tmp_path, monkeypatch):
    first = load_cifar100(png_tree)
    with monkeypatch.context() as patch:
        patch.setattr(images, "read_image", None)
        assert load_cifar100(png_tree).describe() == first.describe()
    one, other = (tmp_path / "cache").rglob("*.v3")
    one.write_bytes(one.read_bytes()[:500])
    other.write_bytes(bytes(9) + other.read_bytes()[9:])
    assert load_cifar100(png_tree).describe() == first.describe()
    Image.new("L", (32, 32), 77).save(png_tree / "train/apple/0.png")
    assert (load_cifar100(png_tree).train_inputs[0] == 77).all()
    Image.new("L", (32, 32)).save(png_tree / "train/apple/new.png")
    assert len(load_cifar100(png_tree).train_labels) == 25
    assert len(list((tmp_path / "cache").rglob("*.v3"))) == 2


def test_a_cache_that_cannot_be_written_only_warns(png_tree, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    before = sorted(png_tree.rglob("*"))
    with pytest.warns(UserWarning, match="could not be cached"):
        assert len(load_cifar100(png_tree).train_inputs) == 24
    assert sorted(png_tree.rglob("*")) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "train/bed/1.png").write_bytes(b""), r"bed.1\.png"),
        (
            lambda root: (p := root / "test/bed/1.png").write_bytes(p.read_bytes()[:900]),
            r"bed.1\.png",
        ),
        (lambda root: Image.new("RGB", (40, 32)).save(root / "test/bed/1.png"), "40×32"),
        (lambda root: (root / "train/eel").mkdir(), "eel holds no images"),
        (lambda root: (root / "test/bed").rename(root / "test/cot"), "no training images: cot"),
        (lambda root: (root / "test").rename(root / "other"), "train but not test"),
    ],
)
def test_damaged_data_is_named(png_tree, damage, message):
    damage(png_tree)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_cifar100(png_tree)


@pytest.mark.parametrize("contents", [b"\x80\x02}q", pickle.dumps(print), pickle.dumps(np.ones(2))])
def test_a_damaged_or_foreign_pickle_is_named(png_tree, tmp_path, contents):
    for name, data in (pickled_files(load_cifar100(png_tree)) | {"test": contents}).items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=r"cannot read .*test"):
        load_cifar100(tmp_path)


@pytest.mark.real_data
def test_the_real_stream_has_the_protocol_s_shape():
    dataset = load_cifar100()
    stream = make_stream(dataset, tasks=20, batch_size=10, validation=0.05, seed=0)
    assert {(len(t.classes), len(t.validation), len(t.test)) for t in stream} == {(5, 125, 500)}
    assert 3 * sum(len(batch) == 10 for task in stream for batch in task.batches) == 14_220
    mean = dataset.train_inputs.view(-1, 3).numpy().mean(0) / 255
    torch.testing.assert_close(mean.tolist(), [0.5071, 0.4865, 0.4409], atol=1e-4, rtol=0)
