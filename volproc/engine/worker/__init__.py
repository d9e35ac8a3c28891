"""The workers: the processes that compute blocks.

1. A `Worker` loads the saved plan, and reads on the board which stages are running.
2. For each stage, a `BlockFetcher` asks daisy for blocks, in threads of its own.
3. The main thread makes an `Attempt` at each block: it notes the attempt in the ledger, and computes.
4. The fetcher's thread commits the attempt, which writes the block and records it as done. Meanwhile the
   main thread computes the next block.

Meanwhile `TimeLimits` ends a worker that hangs, and `Health` retires one that is broken.
"""
