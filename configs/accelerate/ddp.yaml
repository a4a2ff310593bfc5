# DDP on the GPUs of one node. Set num_processes to their number.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: bf16
use_cpu: false
