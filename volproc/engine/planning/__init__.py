"""What a run will do, worked out before anything is written.

1. `dag` finds the operations behind the user's results, puts them in order, and checks their paths.
2. `resume` compares each output with its recipe. Its `Decision` is to start, resume, redo or leave it.
3. `replacing` lists what the decisions would delete, and refuses those that could harm other data.
4. `remaining` finds the stages that have blocks left, and warns if the disk may be too small for them.
5. `resources` turns the argument `workers` into `Pools` of CPU and GPU workers.
"""
