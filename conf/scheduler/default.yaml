# A constant learning rate in adaptation, as in the paper. Supervised training follows model.supervised.
_target_: null
