"""From a job's status, pods and events to what people ask: why, and where did the time go. Pure."""
