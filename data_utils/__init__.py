"""From text files to training batches."""
