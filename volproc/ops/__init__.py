"""The operations, with one module or folder for each. None of them imports the engine.

Each has the same three parts:

1. A public function, such as `map_blocks`, checks the arguments and returns a lazy result.
2. A subclass of `Operation` owns the outputs and lists the stages. Most derive from `VolumeOperation`.
3. A subclass of `Stage` for each pass over the blocks calls on `algorithms` for the arithmetic.

`map_blocks` is the smallest, and the one to read first. `custom` holds `vp.Stage`, which users subclass.
`mask` and `user_function` serve several operations.
"""
