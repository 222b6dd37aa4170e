# The critic's network is configured like net. critic_net.KEY=VALUE changes one key for the critic,
# and critic_net=NAME gives the critic another file of conf/net/.
