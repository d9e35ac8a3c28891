"""The engine computes what the graph describes. It is the only package that uses daisy.

`run.run` goes through these steps:

1. `planning` puts the operations in order, decides what to do with each output, and picks the workers.
2. `workfolder` locks each unfinished output, opens its ledger, and saves the plan for the workers.
3. `driver` runs the stages phase by phase. It starts the workers, and has daisy hand out the blocks.
4. `worker` computes blocks, writes them, and records them in the ledger.
5. `status` sums the run up in a `Report`. It also reads one back from a work folder.

`plan.plan` takes only the first step, and prints what it found. All that volproc has to know about
daisy's behaviour is in `daisy_adapter`.
"""
