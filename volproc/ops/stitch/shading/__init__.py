"""Correcting the shading of tiles while they are fused, as `(tile - dark) / flat`.

1. `correction.Shading` holds the checked options `flat` and `dark`.
2. With any `flat`, the stage `stages.CompareOverlaps` ("brightness") measures small cells of the overlaps.
3. With "auto", `stages.FitFields` ("shading") estimates each channel's field from those.
4. In each worker, a `correction.Corrector` then applies the field to the boxes that the fusion reads.
5. `stages.publish` stores a small picture of the field for the report, and says how much it has helped.
"""
