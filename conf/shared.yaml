# The settings of every command.
defaults:
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
  - _self_

out: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f} # in a sweep, each job gets a numbered subdirectory

# lpld creates and locks the output directory, so Hydra writes nothing into it.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: ""
  job:
    chdir: false
  help:
    footer: Override any of these as key=value. -m sweeps over comma-separated values.
    template: |
      ${hydra.help.header}

      == Groups: choose with group=option ==
      $APP_CONFIG_GROUPS
      == Settings ==
      $CONFIG
      ${hydra.help.footer}
