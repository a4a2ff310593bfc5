"""The public calls: their options and the order of events, with no details of I/O."""
