"""Pose as a target to torch, and call host code over shapes. It knows no compiler."""
