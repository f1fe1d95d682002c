"""File formats."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ocar_repro._data.labels import is_number
from ocar_repro._files import load_tensors
from ocar_repro._benchmarks.metrics import transfer


RESULT_FORMAT, CHECKPOINT_FORMAT, LEARNER_FORMAT = 1, 4, 3
METRICS = ["acc", "aaa", "wc_acc", "probed_acc"]
LEADING = ["benchmark", "method", "seed", "tasks", "eval", *METRICS]


class ForeignFile(ValueError):
    pass


def require_format(path: Path, contents: object, version: int, fields: list[str]) -> dict[str, Any]:
    if not isinstance(contents, dict) or type(contents.get("format")) is not int:
        raise ForeignFile(f"{path} was not written by ocar_repro")
    if contents["format"] not in range(1, version + 1):
        raise ValueError(
            f"{path} has format {contents['format']!r} and this version reads {version}: "
            "upgrade ocar_repro"
        )
    if missing := [name for name in fields if name not in contents]:
        raise ValueError(f"{path} is damaged: it lacks {', '.join(missing)}")
    return contents


def _name_the_sampler(config: Any, is_earlier: bool) -> None:
    "Before records held pooled accuracies, `blurry=true` meant what is now `blurry=loose`."
    if is_earlier and isinstance(config, dict) and config.get("blurry") is True:
        config["blurry"] = "loose"


def read_result(path: Path) -> dict[str, Any]:
    "The contents of a `result.json`."
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    result = require_format(path, contents, RESULT_FORMAT, [*LEADING, "config", "data"])
    with suppress(KeyError, TypeError):  # earlier records lack these two, and hold their source
        result |= {k: v for k, v in transfer(result["test_accuracy"]).items() if k not in result}
    _name_the_sampler(result["config"], "a_last" not in result)
    return result


def _upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    method, learner = checkpoint["config"].get("method"), checkpoint["learner"]
    if checkpoint["format"] == 1 and method in ("derpp", "ocar-derpp"):
        learner["_stored_logits"] = learner.pop("logits")
    elif checkpoint["format"] == 1 and method == "er-lwf":
        learner["loss"] = {key: learner.pop(key) for key in ("teacher", "first_classes")}
    elif checkpoint["format"] == 1 and method == "gdumb":
        checkpoint["progress"]["finishing"] = learner["epoch"]
    _name_the_sampler(checkpoint["config"], checkpoint["format"] < 3)
    return checkpoint


def as_checkpoint(path: Path, contents: object) -> dict[str, Any]:
    "The `contents` of the `checkpoint.pt` at `path`, checked and in the present format."
    fields = ["config", "data", "learner", "progress"]
    return _upgraded(require_format(path, contents, CHECKPOINT_FORMAT, fields))


_FIELDS = ["config", "blueprint", "learner", "labels", "batches", "likelihood", "waiting"]


def read_saved(path: Path) -> dict[str, Any]:
    "The contents of a learner's file, or the same from a run's folder or checkpoint."
    file = path / "checkpoint.pt" if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(f"there is no {file}: name a saved learner or a run's folder")
    if "progress" in (contents := load_tensors(file)):
        return _from_checkpoint(as_checkpoint(file, contents), file)
    return require_format(file, contents, LEARNER_FORMAT, _FIELDS)


def _from_checkpoint(checkpoint: dict[str, Any], file: Path) -> dict[str, Any]:
    config, state = checkpoint["config"], checkpoint["learner"]
    model_spec = checkpoint.get("blueprint") or _earlier_blueprint(checkpoint, file)
    names = model_spec["classes"]
    labels: dict[int, Any] = dict(enumerate(names)) if isinstance(names, list) else names
    if config["benchmark"] not in ("folder", "csv") and all(map(is_number, labels.values())):
        labels = {number: int(name) for number, name in labels.items()}
    return {
        "config": config | {"short_batch": "learn"},  # a user's batches come in any size
        "blueprint": model_spec,
        "learner": state,
        "labels": labels,
        "batches": checkpoint["progress"]["batches"],
        "likelihood": "categorical",
        "waiting": None,
    }


def _earlier_blueprint(checkpoint: dict[str, Any], file: Path) -> dict[str, Any]:
    "Without one, the state shows the shapes, and the result beside it names the classes."
    state, result = checkpoint["learner"], file.with_name("result.json")
    names = read_result(result).get("head_classes", []) if result.exists() else []
    if not {"labels", "memory", "model"} <= state.keys() or len(names) != len(state["labels"]):
        raise ValueError(f"{file} does not name its classes: continue its run for a batch or more")
    images = state["memory"]["images"]
    return {
        "shape": images.shape[1:],
        "dtype": str(images.dtype).removeprefix("torch."),
        "outputs": len(state["model"]["head.weight"]),
        "expects": {},
        "frozen": None,
        "classes": dict(zip(state["labels"], names, strict=True)),
    }
