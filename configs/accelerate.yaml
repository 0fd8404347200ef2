# MULTI_GPU serves CPUs too: it is the only type for which accelerate starts several processes without MPI.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
