# As net, but for any critic_net.KEY=VALUE. critic_net=NAME chooses among the files of net/.
