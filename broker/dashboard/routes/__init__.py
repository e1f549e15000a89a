"""The pages. Like the API's routes, each names a scope, calls a subject, and renders the result."""
