# launch_scripts/torchrun_single_node.sh 2 configs/fsdp2.yaml
# single.yaml explains all settings.
root: runs/fsdp2
strategy: fsdp2
format: sharded
save_every: 50
keep_last: 2
keep_best: 1
