"""The gunicorn master: one thread that forks, watches and replaces child processes.

`process_plan` lists the children that a config asks for, `arbiter` keeps them running, and
`children` is what they run after the fork. The master may import any package but ctl and demo, but
it knows the agents only through `agents.workers` and `agents.worker_spec`.
"""
