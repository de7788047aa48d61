"""Liveness and readiness.

Each service's workers answer the routes in `status` on a private socket. The health process, which
`service` builds, asks the workers there and answers operators and load balancers.
This package may import the rest of monitoring, and http, config, model and runtime.
"""
