"""A fine-tune as a job that `fit` can lay out, and what it asks of the disks."""
