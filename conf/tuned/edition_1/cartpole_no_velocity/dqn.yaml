# @package _global_
# This pair had no preset.
