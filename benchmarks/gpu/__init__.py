"""The check for whoever has a GPU: `python -m benchmarks.gpu`."""
