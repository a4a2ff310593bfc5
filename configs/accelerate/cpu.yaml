# Two CPU processes. Start it with launch_scripts/accelerate_launch.sh, which needs no MPI.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_CPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false # true would make the launcher start one process only
