"""A model trained with candle on a changing cluster has the bits of an unbroken one-rank run."""

import subprocess

if __name__ == "__main__":
    example = ["--manifest-path", "examples/elastic-training/Cargo.toml", "--target-dir", "target/elastic-training"]
    plot = ["--plot", "target/elastic-training/plot.svg"]
    subprocess.run(["cargo", "run", "--quiet", "--release", "--locked", *example, "--", *plot], check=True)
