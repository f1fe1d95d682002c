"""Each reader on a case that is small enough to work by hand."""

import pickle
import random
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_diabetes

from ocar_repro._data import cifar100, clear, folder, mnist, storage, tinyimagenet
from ocar_repro._data.downloads import Source
from ocar_repro._data.images import common_scales, read_image
from ocar_repro._data.labels import match_classes, require_classes
from ocar_repro._data.listing import label_files, list_classes
from ocar_repro._data.randomness import fixed_randomness
from ocar_repro._data.tables import load_table
from ocar_repro._data.tensors import load_samples


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a_pickle_s_colour_planes_come_back_as_sorted_images(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)
    split = {
        "data": pixels.transpose(0, 3, 1, 2).reshape(4, -1),
        "fine_labels": [1, 0, 1, 0],
        "filenames": ["d.png", "c.png", "b.png", "a.png"],
    }
    (tmp_path / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "bed"]}))
    (tmp_path / "train").write_bytes(pickle.dumps(split))
    images, labels, _ = cifar100._read_pickle(tmp_path / "train")
    assert (images.numpy() == pixels[[3, 1, 2, 0]]).all() and labels.tolist() == [0, 0, 1, 1]


def test_clear_s_two_levels_of_metadata_lead_to_the_image(tmp_path):
    (tmp_path / "labeled_metadata.json").write_text('{"10": {"bus": "bus.json"}}')
    (tmp_path / "bus.json").write_text('{"7": {"IMG_PATH": "labeled_images/10/bus/7.jpg"}}')
    expected = {10: {"bus": [tmp_path / "labeled_images/10/bus/7.jpg"]}}
    assert clear._list_buckets(tmp_path) == expected


def test_tinyimagenet_s_annotations_and_not_its_file_names_give_the_labels(tmp_path):
    touch(tmp_path, "images/val_0.JPEG images/val_1.JPEG")
    (tmp_path / "val_annotations.txt").write_text("val_1.JPEG\tn01\t0\nval_0.JPEG\tn02\t0\n")
    listing = tinyimagenet._list_validation(tmp_path)
    names = {label: paths[0].name for label, paths in listing.items()}
    assert names == {"n01": "val_1.JPEG", "n02": "val_0.JPEG"}


def test_the_sixth_of_ten_rotations_is_a_quarter_turn():
    image = torch.randint(256, (32, 32, 1), dtype=torch.uint8)
    turned, domains = mnist._rotate(image.repeat(10, 1, 1, 1), tasks=10)
    assert torch.equal(turned[domains == 5][0], image.rot90())


def test_a_standard_set_is_found_from_above_and_below(tmp_path):
    source = Source("Toys", ("toys",), ("names.txt",), {}, "toys", "names.txt")
    home = (tmp_path / "data/toys").resolve()
    (home / "train").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match='benchmark="folder"'):
        source.locate(home.parent)
    (home / "names.txt").touch()
    assert {source.locate(start) for start in (home.parent, home, home / "train")} == {home}


def test_splits_are_found_from_above_and_below_and_one_class_is_refused(tmp_path):
    pets = tmp_path / "pets"
    touch(pets, "Train/cat/1.png Train/dog/1.png valid/cat/1.png valid/dog/1.png")
    for start in (tmp_path, pets, pets / "Train"):
        assert folder._find_splits(start) == (pets / "Train", pets / "valid")
    with pytest.raises(ValueError, match="Expected <class>/<image>"):
        folder._find_splits(pets / "Train/cat")


def test_litter_a_run_s_folder_and_a_link_back_up_add_no_image(tmp_path):
    touch(tmp_path, "cat/1.JPG cat/._1.JPG cat/Thumbs.db dog/day1/a.webp")
    touch(tmp_path, "__MACOSX/x.png runs/er/curve.csv")
    (tmp_path / "cat/up").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match=r"up \(a link back to"):
        paths, labels = label_files(list_classes(tmp_path), ["dog", "cat"])
    assert [path.name for path in paths] == ["a.webp", "1.JPG"] and labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("spans", "scale"),
    [
        ({"a": (0, 1.0), "overshoot": (0, 1.05)}, (0, 1)),
        ({"dark": (0, 3.0), "b": (0, 240.0)}, (0, 255)),
        ({"a": (-1.0, 0.9), "b": (-0.5, 1.0)}, (-1, 1)),
    ],
)
def test_the_common_scale_of_floats(spans, scale):
    assert common_scales({"F": spans}) == {"F": scale}


def test_16_bit_grey_transparency_and_a_rotation_tag_are_read_as_a_viewer_does(tmp_path):
    upside_down = Image.Exif()
    upside_down[0x0112] = 3
    for image, options, corner in [
        (Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)), {}, 128),
        (Image.new("RGBA", (4, 4)), {}, 255),
        (Image.fromarray(np.arange(16, dtype=np.uint8).reshape(4, 4)), {"exif": upside_down}, 15),
    ]:
        image.save(tmp_path / "x.png", **options)
        assert read_image(tmp_path / "x.png", 4)[0, 0].tolist() == [corner] * 3


def test_a_bare_number_takes_its_name_unless_it_has_two():
    assert match_classes([0, 1, 0, 1], ["cat", "dog", "dog", None]) == ["cat", "dog", "dog", "dog"]
    with pytest.raises(ValueError, match="without a name"):
        match_classes([0, 0, 0], ["cat", "dog", None])


def test_diabetes_scores_are_no_classes_and_a_thousand_pairs_are():
    with pytest.raises(ValueError, match="214 values"):
        require_classes(load_diabetes().target.tolist())
    require_classes([7 * label for label in range(1000)] * 2)


def test_unseeded_transforms_draw_the_same_numbers_and_the_global_generator_goes_on():
    class Jitter:
        def __init__(self):
            self.generator = np.random.default_rng()

        def __call__(self):
            return self.generator.random(), np.random.rand(), random.random(), torch.rand(1).item()

    before = random.getstate()
    draws = []
    for transform in (Jitter(), Jitter()):
        with fixed_randomness([transform]):
            draws.append(transform())
    assert draws[0] == draws[1] and random.getstate() == before


def test_rows_of_a_subset_on_disk_are_those_of_the_tensor():
    images = torch.randint(256, (50, 4, 5, 3), dtype=torch.uint8)
    file = tempfile.TemporaryFile()
    storage._write(images.numpy(), file)
    on_disk = storage.DiskImages(storage._Reader(file), torch.arange(50), (4, 5, 3), torch.uint8)
    odd = torch.arange(50) % 2 == 1
    rows = torch.tensor([7, 0, 24, 7])
    assert torch.equal(storage.subset(on_disk, odd)[rows], images[odd][rows])


def test_a_german_spreadsheet_gives_the_data_of_a_plain_one(tmp_path):
    plain = "label,width,height\n007,1.5,2\nNA,2.5,3\n007,1.25,4\nNA,3,5\n"
    german = (
        "\ufeffLabel;Width; Height;\r\n007;1,5;2;\r\nNA;2,5;3;\r\n007;1,25;4;\r\nNA;3;5;\r\n;;;\r\n"
    )
    found = []
    for text in (plain, german):
        (tmp_path / "table.csv").write_bytes(text.encode())
        found.append(load_table(tmp_path / "table.csv"))
    assert found[0].describe() == found[1].describe() and found[1].classes == ["007", "NA"]


def test_a_tensor_an_array_and_pil_images_are_one_data_set_whatever_the_labels():
    x = torch.randint(256, (20, 3, 6, 5), dtype=torch.uint8)
    y = torch.arange(20) % 2
    arrays = x.permute(0, 2, 3, 1).numpy()
    images = [(Image.fromarray(a), ["cat", "dog"][k]) for a, k in zip(arrays, y, strict=True)]
    datasets = [load_samples(data) for data in [(x, y), (arrays, 7 - 5 * y.numpy()), images]]
    assert len({dataset.describe()["sha256"] for dataset in datasets}) == 1
