"""A repository of a container registry as a remote."""
