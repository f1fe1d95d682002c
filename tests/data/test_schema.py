"""The schema that reads the input of both `run` and `OnlineLearner`."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from ocar_repro._data.frames import as_frame, matched, values_in
from ocar_repro._data.schema import NetworkInput, Schema
from ocar_repro._data.tensors import load_samples
from ocar_repro._data.text import pack_tokens

NEW = Schema()
TABLE = pd.DataFrame({"T": [1, 1, 2], "t": [0.5, 0.25, 0]})
PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


def test_an_image_and_its_bytes_with_the_channels_first_or_last_are_the_same_input():
    schema = Schema(NetworkInput(image_size=8))
    for image in (Image.fromarray(PIXELS), PIXELS, PIXELS.transpose(2, 0, 1)):
        assert torch.equal(schema.encode_inputs([image])[0], torch.tensor(PIXELS))
        assert torch.equal(NEW.encode_sample(image), torch.tensor(PIXELS))


@pytest.mark.parametrize("shape", [(), (5,), (5, 4), (3, 5, 4), (2, 3, 5, 4)])
def test_samples_and_batches_of_floats_are_laid_out_alike(shape):
    x = np.random.default_rng(0).normal(size=(6, *shape))
    samples = torch.stack([NEW.encode_sample(sample) for sample in x])
    torch.testing.assert_close(samples, NEW.encode_inputs(x), rtol=0, atol=0)


def test_a_missing_value_is_named_by_its_sample():
    with pytest.raises(ValueError, match="sample 1 of x holds nan"):
        NEW.encode_inputs([[1.0], [float("nan")]])


def test_the_first_batch_gives_a_new_schema_that_prints_and_is_saved():
    schema, inputs, targets = NEW.encode(TABLE, pd.DataFrame({"a": [1.0] * 3, "b": [2.0] * 3}))
    assert inputs[0].tolist() == [1, 0.5] and targets == [(1, 2)] * 3
    assert str(NEW) == "Schema(no data yet)"
    assert str(schema) == (
        "Schema(float64 samples of shape (2,); columns ['T', 't']; targets ['a', 'b'])"
    )
    saved = schema.state_dict()
    loaded = NEW.with_state(saved | {"shape": [2], "dtype": "float64"})
    assert str(loaded) == str(schema) and loaded.target_dtype == torch.float64
    with pytest.raises(ValueError, match=r"shape \(2,\), as before"):
        loaded.encode_inputs(np.zeros((1, 3)))


def test_columns_that_differ_only_in_case_are_told_apart():
    frame = as_frame(TABLE)
    assert values_in(frame, matched(["t", "T"], frame.columns, "x"), "x")[0].tolist() == [0.5, 1]


def test_a_row_counter_is_left_out_of_every_batch_and_with_a_warning_if_its_name_does_not_tell():
    table = pd.DataFrame({"Unnamed: 0": np.arange(30)[::-1], "day": np.arange(30), "t": 0.5})
    with pytest.warns(UserWarning, match="'day' of x only counts the rows"):
        schema, inputs, _ = NEW.encode(table, [0] * 30)
    assert (schema.columns, schema.left_out) == (["t"], ["Unnamed: 0", "day"])
    loaded = NEW.with_state(schema.state_dict() | {"shape": [1], "dtype": "float64"})
    assert torch.equal(loaded.encode(table[:2], [0, 0])[1], inputs[:2])
    with pytest.raises(ValueError, match="no features"):
        NEW.encode(table[["Unnamed: 0"]], [0] * 30)


def test_a_new_column_is_refused_in_training_data_and_ignored_in_test_data():
    first, later = (TABLE, [0, 1, 1]), (TABLE.assign(extra=0.5), [0, 1, 1])
    schema = NEW.encode(*first)[0]
    assert schema.encode_inputs(later[0]).shape == load_samples(first, later).test_inputs.shape
    for read in (lambda: schema.encode(*later), lambda: load_samples([first, later])):
        with pytest.raises(ValueError, match="earlier batches lacked"):
            read()


def test_whole_numbers_stay_whole_only_for_an_embedding():
    x = np.arange(6).reshape(2, 3)
    assert NEW.encode_inputs(x).dtype == torch.float64
    assert Schema(NetworkInput(takes_integers=True)).encode_inputs(x).dtype == torch.long


def test_features_may_be_huge_and_images_may_not():
    assert NEW.encode_sample([1.7e18]).item() == NEW.encode_inputs([[1.7e18]]).item() == 1.7e18
    for x, limit in [(np.full((1, 2), 1e30), "30"), (np.full((1, 1, 2, 2), 1e12), "12")]:
        for read in (NEW.encode_inputs, lambda x: NEW.encode_sample(x[0])):
            with pytest.raises(ValueError, match=rf"below 1e\+{limit}"):
                read(x)


def test_image_size_gives_bytes_the_network_s_channels_and_refuses_floats():
    schema = Schema(NetworkInput(image_size=4, resizes_bytes=True, channels=1))
    assert (
        schema.encode_sample(PIXELS).shape == schema.encode_inputs([PIXELS])[0].shape == (4, 4, 1)
    )
    for read in (schema.encode_sample, schema.encode_inputs):
        with pytest.raises(ValueError, match="uint8 images only"):
            read(PIXELS / 255)


def test_without_image_size_the_first_pictures_keep_their_size_if_they_share_one():
    image = Image.fromarray(PIXELS)
    assert torch.equal(NEW.encode_inputs([image])[0], torch.tensor(PIXELS))
    with pytest.raises(ValueError, match="image_size"):
        NEW.encode_inputs([image, image.resize((4, 4))])


def test_the_first_pictures_of_floats_fix_the_scale_of_the_rest():
    dim, usual, bright = (Image.new("F", (2, 2), value) for value in (1, 200, 60_000))
    schema, inputs, _ = NEW.encode([usual], [0])
    assert inputs.max() == 200 and schema.encode_inputs([dim]).max() == 1
    with pytest.raises(ValueError, match="which was white"):
        schema.encode([bright], [0])


def test_tokens_are_packed_alike_with_and_without_their_padding():
    padded = {"input_ids": [[5, 6, 0], [7, 8, 9]], "attention_mask": [[1, 1, 0], [1, 1, 1]]}
    batch = pack_tokens(padded, 4)
    assert batch[:, 0].tolist() == [[5, 6, -1, -1], [7, 8, 9, -1]]
    assert torch.equal(batch, pack_tokens({"input_ids": [[5, 6], [7, 8, 9]]}, 4))
