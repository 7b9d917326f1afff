"""The parts of `shardwright.transformers`."""
