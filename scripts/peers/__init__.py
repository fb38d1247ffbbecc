"""specjax beside other engines. They run in an environment of their own."""
