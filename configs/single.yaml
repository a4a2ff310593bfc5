# python examples/train.py configs/single.yaml
# Every setting is listed here. Any can be replaced on the command line: steps=500 root=runs/longer

root: runs/single   # a directory, or a URL such as s3://bucket/run
strategy: single    # single, ddp, fsdp1 or fsdp2
device: auto        # auto takes GPUs if there is one for each rank; or cpu

# Checkpoints
format: auto        # auto, full or sharded
save_every: 50      # steps, or a duration such as 15m
keep_last: 2        # with none of the three keep_ settings, nothing is deleted
keep_best: 1        # by validation loss
keep_every: null    # multiples of this step are saved and stay for good
async_save: false
mirror: null        # a second root that checkpoints are copied to
disk_copies: null   # for a root on each node's own disk: how many disks get each shard
timeout: 600        # seconds to wait for storage or another rank, in collectives too

# Training
steps: 200
warmup_steps: 20
learning_rate: 3e-3
batch_size: 16      # per rank
workers: 0          # data loading processes per rank
seed: 0
log_every: 10

# Model
layers: 2
width: 64
heads: 4
context: 64
dropout: 0.1
