"""What passes between ranks in a save or a load: plans, gathered shards and relayed files."""
