"""The algorithms. None inherits from another; a variant is a YAML file."""

from rl.agents.discrete_sac import DiscreteSAC
from rl.agents.sac import SAC

SAC.for_discrete_actions = DiscreteSAC  # sac.py cannot import its own subclass.
