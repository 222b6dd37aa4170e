# Needs the point_maze extra. +env.kwargs.continuing_task=false ends an episode at the goal.
_target_: rl.envs.point_maze.make_point_maze
id: PointMaze_UMaze-v3
kwargs: {}
