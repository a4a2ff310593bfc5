# The job that launch_scripts/demo.sh kills and resumes. single.yaml explains all settings.
root: runs/demo     # each demo makes a new folder here
strategy: fsdp2
format: sharded
steps: 200
log_every: 20
save_every: 25
keep_last: 1
keep_best: 2
keep_every: 100
