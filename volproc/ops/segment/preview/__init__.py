"""Trying a model on one block before a run. `operation.preview` takes these steps:

1. `sampling.sample_blocks` reads a few blocks, to find one with signal and to estimate the statistics.
2. The model labels that block in the calling process, while its time and memory are measured.
3. `result.Preview` holds the labels and the estimates for the whole run, and draws the picture.

With `sweep=`, step 2 is repeated for each combination of options, and `sweep.Sweep` holds the previews.
"""
