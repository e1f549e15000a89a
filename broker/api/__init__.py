"""The REST API. A route names a scope, calls a subject's package, and shapes the answer."""
