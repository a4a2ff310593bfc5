"""A root that lies on the nodes' own disks, each of which holds some of a checkpoint's files."""
