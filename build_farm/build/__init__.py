"""Plan, compile in isolated workers, check, and publish. docs/building.md describes the processes."""
