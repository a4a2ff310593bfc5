# Every TPU device of this host: torch_xla counts them, whatever num_processes says.
compute_environment: LOCAL_MACHINE
distributed_type: XLA
main_training_function: main
num_machines: 1
num_processes: 1
mixed_precision: "no"
use_cpu: false
