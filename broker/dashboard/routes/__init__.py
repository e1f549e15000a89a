"""The pages. Like the API's routes, they name a scope, call `fleet`, and shape the answer."""
