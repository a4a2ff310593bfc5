# launch_scripts/torchrun_single_node.sh 2 configs/ddp.yaml
# single.yaml explains all settings.
root: runs/ddp
strategy: ddp
format: full
save_every: 50
keep_last: 2
keep_best: 1
