"""`vp.mesh`: the surface of each object of a label volume, in triangles.

1. `stage.MeshStage` runs marching cubes on each block, and writes a fragment for each object in it.
2. `operation.MakeMeshes.finish` checks the fragments, and lists those of each object.
3. `result.Meshes` reads them back. `storage.meshes` knows the files.
"""
