"""The gunicorn master: one thread that forks, watches and replaces children."""
