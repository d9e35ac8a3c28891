"""Cellpose in two steps: the network on GPU workers, and then the following of its flows on CPU workers.

1. `job.NetworkJob` lays out the tiles that Cellpose would cut from the whole volume, in blocks.
2. The stage `network.RunNetwork` sends each block's tiles through the network (`blending.py`), and stores the
   block's share of the flows (`shares.ShareStore`).
3. For Cellpose 4's check of flows in planes, the stage `follow.Extents` finds each plane's longest object.
4. The stage `follow.Follow` finds the objects of each block, and stores them as fragments. Every block finds
   an object at the same seed, so `follow.SeedRules` joins fragments by their seeds.

`segment.routes` lines these stages up for `vp.segment`. `operation.flows` writes the flows to a volume after
step 2, and the model `model.FollowFlows` starts from such a volume. Outside a run, `live.LiveFlows` computes
just the flows that a preview or an audit looks at. The arithmetic is in `algorithms.flows`.
"""
