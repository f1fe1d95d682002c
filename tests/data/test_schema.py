"""The schema that reads the input of both `run` and `OnlineLearner`."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from ocar_repro._data.frames import as_frame, matched, values_in
from ocar_repro._data.schema import NetworkInput, Schema
from ocar_repro._data.text import pack_tokens

RUN, ONLINE = Schema("run"), Schema("online")
TABLE = pd.DataFrame({"T": [1, 1, 2], "t": [0.5, 0.25, 0]})
PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


def test_an_image_and_its_bytes_with_the_channels_first_or_last_are_the_same_input():
    schema = Schema("online", NetworkInput(image_size=8))
    for image in (Image.fromarray(PIXELS), PIXELS, PIXELS.transpose(2, 0, 1)):
        assert torch.equal(schema.encode_inputs([image])[0], torch.tensor(PIXELS))
        assert torch.equal(RUN.encode_sample(image, {}), torch.tensor(PIXELS))


@pytest.mark.parametrize("shape", [(), (5,), (5, 4), (3, 5, 4), (2, 3, 5, 4)])
def test_both_rules_lay_out_floats_alike(shape):
    x = np.random.default_rng(0).normal(size=(6, *shape))
    samples = torch.stack([RUN.encode_sample(sample, {}) for sample in x])
    torch.testing.assert_close(samples, ONLINE.encode_inputs(x), rtol=0, atol=0)


def test_a_missing_value_is_named_by_its_sample():
    with pytest.raises(ValueError, match="sample 1 of x holds nan"):
        ONLINE.encode_inputs([[1.0], [float("nan")]])


def test_the_first_batch_gives_a_new_schema_that_prints_and_is_saved():
    schema, inputs, targets = ONLINE.encode(TABLE, pd.DataFrame({"a": [1.0] * 3, "b": [2.0] * 3}))
    assert inputs[0].tolist() == [1, 0.5] and targets == [(1, 2)] * 3
    assert str(ONLINE) == "Schema(no data yet)"
    assert str(schema) == (
        "Schema(float32 samples of shape (2,); columns ['T', 't']; targets ['a', 'b'])"
    )
    saved = schema.state_dict()
    assert list(saved) == ["columns", "target_columns", "is_text", "wide_targets"]
    loaded = ONLINE.with_state(saved | {"shape": [2], "dtype": "float32"})
    assert str(loaded) == str(schema) and loaded.target_dtype == torch.float64
    with pytest.raises(ValueError, match=r"shape \(2,\), as before"):
        loaded.encode_inputs(np.zeros((1, 3)))


def test_columns_that_differ_only_in_case_are_told_apart():
    frame = as_frame(TABLE)
    assert values_in(frame, matched(["t", "T"], frame.columns, "x"), "x")[0].tolist() == [0.5, 1]


def test_a_row_counter_is_left_out_of_a_run_and_refused_online():
    frame = as_frame(TABLE.assign(**{"Unnamed: 0": [2, 0, 1]}))
    schema = RUN.with_columns(frame, "x")
    assert (schema.columns, schema.left_out) == (["T", "t"], ["Unnamed: 0"])
    with pytest.raises(ValueError, match="only counts the rows"):
        ONLINE.with_columns(frame, "x")


def test_a_new_column_is_ignored_by_a_run_and_refused_online():
    first, later = as_frame(TABLE), as_frame(TABLE.assign(extra=0.5))
    schema = RUN.with_columns(first, "x").with_columns(later, "x")
    assert schema.encode_table(later, "x").shape == (3, 2)
    with pytest.raises(ValueError, match="earlier batches lacked"):
        ONLINE.with_columns(first, "x").with_columns(later, "x")


def test_whole_numbers_stay_whole_in_a_run_and_online_only_for_an_embedding():
    x = np.arange(6).reshape(2, 3)
    assert RUN.encode_sample(x[0], {}).dtype == torch.long
    assert ONLINE.encode_inputs(x).dtype == torch.float32
    assert Schema("online", NetworkInput(takes_integers=True)).encode_inputs(x).dtype == torch.long


def test_a_huge_value_is_taken_by_a_run_and_refused_online():
    assert RUN.encode_sample([1e20], {}).item() == pytest.approx(1e20)
    with pytest.raises(ValueError, match=r"below 1e\+12"):
        ONLINE.encode_inputs([[1e20]])


def test_image_size_makes_a_run_s_bytes_rgb_and_refuses_its_floats():
    network = NetworkInput(image_size=4, resizes_bytes=True, channels=1)
    run, online = Schema("run", network), Schema("online", network)
    grey = PIXELS[..., 0]
    assert run.encode_sample(grey, {}).shape == (4, 4, 3)
    assert online.encode_inputs([grey]).shape == (1, 4, 4, 1)
    assert online.encode_inputs([grey / 255]).shape == (1, 8, 8)
    with pytest.raises(ValueError, match="uint8 images only"):
        run.encode_sample(grey / 255, {})


def test_tokens_are_packed_alike_with_and_without_their_padding():
    padded = {"input_ids": [[5, 6, 0], [7, 8, 9]], "attention_mask": [[1, 1, 0], [1, 1, 1]]}
    batch = pack_tokens(padded, 4)
    assert batch[:, 0].tolist() == [[5, 6, -1, -1], [7, 8, 9, -1]]
    assert torch.equal(batch, pack_tokens({"input_ids": [[5, 6], [7, 8, 9]]}, 4))
