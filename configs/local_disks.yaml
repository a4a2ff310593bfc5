# launch_scripts/local_disks.sh node0 3:4 gpu /scratch/run s3://bucket/run
# single.yaml explains all settings.
root: runs/local_disks
strategy: fsdp2
disk_copies: 2
async_save: true
save_every: 50
keep_last: 2
