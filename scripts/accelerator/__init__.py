"""The accelerator benchmark, a module for each part."""
