"""Renders results as text, JSON, Markdown, HTML, JUnit XML and GitHub annotations."""
