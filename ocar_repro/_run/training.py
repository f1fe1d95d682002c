"""Training an experiment to its end, with a progress bar and checkpoints."""

import time
import warnings
from statistics import fmean

from tqdm import tqdm

from ocar_repro._gpu.fleet import Steps
from ocar_repro._methods.unsaved import changed_since, unsaved_message
from ocar_repro._run.budget import require_within_budget
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.records import RunFolder
from ocar_repro._run.step_file import StepFile

_CHECKPOINT_SECONDS = 60


class _Checkpointer:
    "Writes checkpoints into `folder`. Without one, it still checks that the state could be saved."

    def __init__(self, experiment: Experiment, folder: RunFolder | None) -> None:
        self.experiment = experiment
        self.folder = folder
        # A user's method may change attributes that its state_dict leaves out.
        self.is_watched = bool(folder and experiment.config.method.code)
        self.first_state = experiment.learner.unsaved_state() if self.is_watched else {}
        self.unsaved: list[str] = []
        self.saved_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at > _CHECKPOINT_SECONDS

    def save(self) -> None:
        experiment = self.experiment
        learner, progress = experiment.state()
        if self.is_watched and not self.unsaved:
            self.unsaved.extend(changed_since(self.first_state, experiment.learner))
            if self.unsaved:
                warnings.warn(unsaved_message(self.unsaved), stacklevel=2)
        if self.folder:
            names = {"classes": experiment.dataset.classes, "columns": experiment.dataset.columns}
            model_spec = experiment.trainer.model_spec() | names
            self.folder.save_checkpoint(
                learner, progress, blueprint=model_spec, unsaved=self.unsaved
            )
        self.saved_at = time.monotonic()
        require_within_budget(experiment.trainer, experiment.progress.batches)


def train(experiment: Experiment, folder: RunFolder | None, shows_progress: bool) -> Steps:
    """Advance to the end, and yield after each batch, so that the caller can stop or take turns.

    A checkpoint is written at the start, every minute, at the end, and when the generator is
    closed. After an exception the state may be that of half a step, so none is written.
    """
    checkpointer = _Checkpointer(experiment, folder)
    progress = experiment.progress
    log = experiment.setup.step_log
    steps = StepFile(folder.steps_path, progress.logged_steps) if folder and log else None
    with tqdm(
        desc=experiment.config.method.name,
        total=experiment.starts[-1],
        initial=progress.batches,
        unit="batch",
        disable=not shows_progress,
    ) as bar:
        try:
            checkpointer.save()
            while not experiment.is_finished:
                experiment.advance()
                if log and steps and (rows := log.take()):
                    steps.append(rows, progress.batches, progress.logged_steps + 1)
                    progress.logged_steps += len(rows)
                scores = progress.test_accuracy
                if scores and scores[-1]:
                    status = f"Acc {fmean(scores[-1]):.1f} after task {len(scores)}"
                    bar.set_postfix_str(status, refresh=False)
                bar.update(progress.batches - bar.n)
                if checkpointer.is_due():
                    checkpointer.save()
                yield
            checkpointer.save()
        except GeneratorExit:
            checkpointer.save()
            raise
        finally:
            experiment.setup.engine.forget()  # free the graphs before their stream is given back
