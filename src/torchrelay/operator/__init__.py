"""The Kubernetes operator, which carries out the planner's decisions.

A change reaches `informers`, which put its job on the `workqueue`. The `reconciler` plans and stores the
status, and the `write_scheduler` sends the plan's `writes`. All lasting state is in the cluster.
"""
