"""The event log, as a feed for programs and a timeline for people."""
