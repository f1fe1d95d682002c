"""`OnlineLearner`, and what it needs around a `Trainer`."""
