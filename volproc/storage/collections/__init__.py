"""Many images at once: finding them, and placing the outputs that are made from them.

1. `finding.find_images` lists by name the images of a plate, a container, a folder or a glob.
2. `plate_files` groups files that are named by well and field.
3. A `CollectionOutput` gives each image of a result its path, and all of them one work folder.
4. A `SharedFile` in that folder holds what is worked out from all images, such as their statistics.
"""
