"""`ocar sweep` and `ocar tune`.

`grid` plans a sweep's runs, and `local` or `slurm` starts them. `tuning` searches hyperparameters.
"""
