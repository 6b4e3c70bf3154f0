"""Pure functions behind `why` and `history`, from a job's status, pods and events. Start at `why`."""
