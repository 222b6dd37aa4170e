# @package _global_
preset: gpu/craftax/ppo
vec:
  stagger: false  # Deaths already spread the episodes.
