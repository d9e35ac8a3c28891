"""Cellpose 3 and 4 as a model. Nothing in it depends on where a block ends.

1. `model.Cellpose` checks its arguments with `options.py`, and finds its `weights.Weights`.
2. The driver downloads and checks the weights, and the run measures the volume's intensity range.
3. Each worker loads a `network.Network` once, in `Cellpose.load`, and scales the image by that range.
4. By flows, which is the default, `segment.flows` does the rest, with the settings in `two_steps.TwoSteps`.
   By blocks, `inference.label_block` calls Cellpose's `eval`.

All that differs between the major versions is in the adapters `version3.py` and `version4.py`, which define
the same names. `installed.adapter()` returns the one that applies. By blocks, version 3 also needs
`padding.py`.
"""
