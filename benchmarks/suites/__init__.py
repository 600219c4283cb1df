"""The cases. Each module has `cases(options)`, and a docstring that heads its table."""
