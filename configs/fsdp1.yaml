# launch_scripts/torchrun_single_node.sh 2 configs/fsdp1.yaml
# single.yaml explains all settings.
root: runs/fsdp1
strategy: fsdp1
format: sharded
save_every: 50
keep_last: 2
keep_best: 1
