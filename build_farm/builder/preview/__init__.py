"""What `plan` says about a build that has not run."""
