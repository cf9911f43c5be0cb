# @package _global_
# Generated street scenes, clear → fog.
defaults:
  - override /model: demo

dataset:
  name: demo
