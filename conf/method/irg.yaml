# @package _global_
# The supplement's main baseline, with the threshold and EMA of its released code.
method:
  name: irg
  terms:
    irg: 1.0
  append_hpl: true
  irg:
    graph_width: 512
    xavier_gain: 0.02
    positive_threshold: 0.5
    temperature: 0.07
    contrastive_weight: 0.5
hpl:
  threshold: 0.9
ema:
  keep: 0.9
