"""The parts of `python -m shardwright.check`. A new promise joins `rows.ROWS`."""
