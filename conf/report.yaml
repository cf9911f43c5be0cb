defaults:
  - shared
  - _self_

runs: null # [DIR,…]: the directories of runs, of sweeps or of lpld evaluate

hydra:
  help:
    header: "lpld report: compare runs=[DIR,…], or all the jobs of a sweep."
