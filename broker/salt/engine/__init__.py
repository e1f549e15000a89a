"""A Salt engine that keeps a master's accepted keys in step with the bootstrap broker.

`broker salt install` sets it up. By hand, save it as bootstrap_broker.py in one of the master's
`engines_dirs`, and configure:

    engines:
      - bootstrap_broker:
          url: https://broker.internal:8080
          token_file: /etc/salt/broker.token

The engine saves each of the broker's decisions in a ledger on the master, and then makes the key
files match the ledger. So after a crash it only has to repeat the second step, and a broker whose
database was lost or restored can't bring back a key that was revoked.

It runs in Salt's own Python, 3.10 or later, and may import only Salt and the standard library.
"""
