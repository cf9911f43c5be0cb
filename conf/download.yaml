defaults:
  - shared
  - _self_

datasets: null # [voc,clipart]: any of voc, voc2007, voc2012, clipart, watercolor and comic
data_root: null # by default $LPLD_DATA
out: null # where the datasets are unpacked; by default data_root
mirror: null # the URL of a directory with the same archives, used instead of the official hosts

hydra:
  help:
    header: "lpld download: download and unpack the benchmark datasets that need no registration."
