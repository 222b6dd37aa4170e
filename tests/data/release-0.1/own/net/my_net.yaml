_target_: my_net.Wide
width: 8
