"""`specjax serve`: HTTP in, calls of the scheduler, events out. It needs the extra `serve`."""
