"""The command line: arguments in, library calls, printing.

The library is imported inside the commands, so that help and usage errors come at once.
"""
