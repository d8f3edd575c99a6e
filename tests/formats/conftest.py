collect_ignore_glob = ["v[0-9]*"]  # nbval would run the notebooks among the fixtures.
