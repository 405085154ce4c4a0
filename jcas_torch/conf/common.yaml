# Settings common to all commands.
device: auto  # auto, cpu or cuda

hydra:
  sweep:
    dir: runs  # directory of multirun.yaml, which records the jobs of a sweep
  help:
    template: |-
      ${hydra.help.header}

      Settings, each changed as key=value:

      $CONFIG
