"""The commands that show or check a volume: `info`, `preview`, `audit` and `report`."""
