name: lpld
terms: # loss term → weight
  distillation: 0.1
