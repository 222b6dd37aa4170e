"""Adapters for the robot simulators that are batched in torch: mjlab, Isaac Lab and ManiSkill."""
