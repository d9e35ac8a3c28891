"""`vp.view`: images, labels, tables and meshes in neuroglancer.

1. `items.Item` opens each thing that the user gave, and opens it again while it is unfinished.
2. `volumes` and `tables` present them in formats that neuroglancer reads, without writing any file.
3. `scene.Scene` arranges them as layers in one space.
4. `server.Viewer` serves the layers and neuroglancer's page, and `command.view` tells the user where.
"""
