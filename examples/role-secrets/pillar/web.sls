session_key: example-web-secret
