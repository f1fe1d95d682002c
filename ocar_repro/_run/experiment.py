"""An experiment, built from its configuration and its data."""

from ocar_repro._benchmarks.experiment import Experiment as Experiment
