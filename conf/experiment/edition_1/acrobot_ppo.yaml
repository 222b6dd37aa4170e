# @package _global_
defaults:
  - override /env: acrobot
  - override /agent: ppo

total_steps: 400_000
compile: true
