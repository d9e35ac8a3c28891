"""Files and folders, on a disk or behind a URL. Nothing here knows about voxels or axes.

A path is a string, and goes through these steps:

1. `paths.absolute` checks what the user gave, and makes it an absolute path or a URL.
2. The other functions of `paths` list, read, write and delete small files, wherever they are.
3. For a disk, they write through `atomic`, which never leaves half a file. For a URL, they go through
   `kvstore`, which sets up tensorstore and translates its errors. `aws` finds the S3 server.
4. `remote_file.open_file` opens a large file, such as a TIFF, for reading at any offset.
5. During a run, `outages.waits` repeats a call for as long as its store is away.
"""
