"""A task is a module that turns a model's output into one column per thing to explain."""
