defaults:
  - auto
  - _self_

_target_: torch.optim.SGD
